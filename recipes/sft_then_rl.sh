#!/usr/bin/env bash
# Fine-tune on GSM8K's solutions, and go on with GRPO. Arguments before `--` go to the first stage, the rest to the second.
set -euo pipefail
here=$(dirname "$0")
data=${DATA:-outputs/gsm8k}
start=${SFT_DIR:-checkpoints/gsm8k/sft}
[ -e "$data/test.parquet" ] || python "$here/../examples/gsm8k.py" "$data"
first=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do first+=("$1"); shift; done

python -m trainer.main_sft \
    model.path=Qwen/Qwen2.5-0.5B-Instruct \
    data.train_files="$data/train.parquet" \
    data.val_files="$data/test.parquet" \
    data.train_batch_size=64 \
    optim.lr_scheduler=cosine \
    trainer.total_epochs=2 \
    trainer.test_freq=after_each_epoch \
    trainer.default_local_dir="$start" \
    ${first[@]+"${first[@]}"}

exec "$here/grpo.sh" actor_rollout_ref.model.path="$start" trainer.experiment_name=sft_then_rl "${@:2}"
