#!/usr/bin/env bash
# Start Ray on a Slurm allocation, and train. A pre-empted job saves, is requeued, and resumes.
#
#   sbatch --nodes=2 scripts/slurm.sh trainer.save_freq=10 trainer.default_local_dir=/shared/run KEY=VALUE ...
#
# Slurm must leave time for the save: see KillWait and GraceTime in docs/clusters.md.
#
#SBATCH --job-name=verl_like
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@180
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# This script runs on the first node. Its name would not do as an address: there it may stand for 127.0.1.1.
head_address=$(python -c "import ray; print(ray.util.get_node_ip_address())")
port=${RAY_PORT:-6379}
# srun hands the token to the other nodes, so they need no shared home folder.
RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
export RAY_AUTH_TOKEN RAY_ADDRESS=$head_address:$port RAY_USAGE_STATS_ENABLED=0

# When GraceTime begins, Slurm signals a job's steps, but not its script. This step passes the signal on.
{
    srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" sleep infinity || true
    kill -TERM $$ 2>/dev/null
} &

# Ray must outlive Slurm's SIGTERM, so that the trainer can save. It ends when its input is closed instead.
ray_until_end_of_input='
    trap "" TERM
    env --block-signal=TERM ray start --block "$@" &
    cat
    kill -KILL $!
'
inputs=()

# srun answers SIGTERM by killing its step. `setsid` hides it from the signal that this script's processes get.
start_ray() {
    local node=$1
    shift
    exec {input}> >(
        setsid --fork srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" bash -c "$ray_until_end_of_input" ray "$@"
    )
    inputs+=("$input")
}

# Otherwise Ray would keep the nodes until KillWait has passed.
stop_ray() {
    for input in "${inputs[@]}"; do
        exec {input}>&-
    done
    sleep 2 # Slurm may kill srun as soon as this script ends
}
trap stop_ray EXIT

start_ray "${nodes[0]}" --head --port="$port"
for _ in {1..60}; do
    if timeout 10 ray health-check --address "$RAY_ADDRESS" 2>/dev/null; then
        break
    fi
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address "$RAY_ADDRESS"
done

python -m trainer.main_ppo trainer.nnodes="${#nodes[@]}" trainer.resource_timeout=300 "$@" &
trainer=$!
trap 'kill -TERM "$trainer" 2>/dev/null || true' TERM
while kill -0 "$trainer" 2>/dev/null; do
    wait "$trainer" || true # a signal ends this early
done
status=0
wait "$trainer" || status=$?
stop_ray
trap - EXIT

# Slurm does not requeue a pre-empted job that ends by itself within its GraceTime.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $status == 143 && $job == *JobState=RUNNING* && $job == *PreemptTime=[0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
