#!/usr/bin/env bash
# Start Ray on a Slurm allocation, and train. A pre-empted job saves, is requeued, and resumes.
#
#   sbatch --nodes=2 scripts/slurm.sh trainer.save_freq=10 trainer.default_local_dir=/shared/run KEY=VALUE ...
#
#SBATCH --job-name=verl_like
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@180
set -euo pipefail
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export RAY_ADDRESS=${nodes[0]}:6379 RAY_USAGE_STATS_ENABLED=0

# Slurm sends SIGTERM to every process. Ray must outlive it, so that the trainer can save.
start_ray() { srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" env --block-signal=TERM ray start --block "${@:2}" & }

start_ray "${nodes[0]}" --head --port=6379
for _ in {1..60}; do timeout 10 ray health-check --address "$RAY_ADDRESS" 2>/dev/null && break || sleep 2; done
for node in "${nodes[@]:1}"; do start_ray "$node" --address "$RAY_ADDRESS"; done

exec python -m trainer.main_ppo trainer.nnodes="${#nodes[@]}" trainer.resource_timeout=300 "$@"
