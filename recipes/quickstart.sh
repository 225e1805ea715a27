#!/usr/bin/env bash
# GRPO teaches SmolLM2-135M-Instruct to answer sums briefly, in minutes on a CPU. Arguments are further overrides.
# RUN is the folder that gets the data, the model, its answers and a plot.
set -euo pipefail
examples=$(cd "$(dirname "$0")/../examples" && pwd)
examples=${examples#"$PWD/"}
run=${RUN:-outputs/addition}
# The model's own chat template, without its default system message, which is longer than the question.
template="{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
template+="{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"

python "$examples/addition.py" "$run"
python -m trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$run/train.jsonl" \
    data.val_files="$run/test.jsonl" \
    data.train_batch_size=4 \
    data.max_prompt_length=32 \
    data.max_response_length=12 \
    reward.custom_reward_function.path="$examples/addition.py" \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    actor_rollout_ref.model.custom_chat_template="$template" \
    actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.actor.checkpoint.save_contents=[model,hf_model] \
    actor_rollout_ref.rollout.n=8 \
    trainer.n_gpus_per_node=1 \
    trainer.project_name=quickstart \
    trainer.experiment_name=addition \
    trainer.logger=[console,file] \
    trainer.default_local_dir="$run" \
    trainer.validation_data_dir="$run/answers" \
    trainer.total_training_steps=30 \
    trainer.test_freq=10 \
    trainer.save_freq=30 \
    "$@"

[ -e "$run/latest_checkpointed_iteration.txt" ] || exit 0 # a dry run, for instance
python "$examples/before_and_after.py" "$run/answers"
echo
python -m trainer.plot "$run" --output "$run/curves.png" || true # it says so if matplotlib is missing
echo "To chat with the model:"
echo "  python $examples/chat.py $run/global_step_$(cat "$run/latest_checkpointed_iteration.txt")/actor/huggingface"
