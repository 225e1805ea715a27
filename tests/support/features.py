"""The settings that turn on any set of features in a toy run."""

from support.agents import gsm8k_rows, tool_file
from support.models import tiny_caller
from support.runs import toy_rows, write_rows
from support.vision import pictured_rows, tiny_vlm

REWARD = "def compute_score(solution_str): return len(solution_str) / 100"


def settings_for(features, folder):
    rows = gsm8k_rows(pictured_rows(folder) if "vision" in features else toy_rows(8))
    uses_vllm = "vllm" in features or ("tensor parallelism" in features and "native" not in features)
    adapter = {"lora_rank": 4}
    tools = {
        "tool_config_path": tool_file(folder, "support.agents.LoggedTool", log=str(folder / "calls")),
        "max_assistant_turns": 3,
    }
    options = {
        "lora": {"A.model": adapter, "critic.model": adapter, "A.actor.optim.lr": 1e-2},
        "multi-turn": {"A.rollout.multi_turn": tools},
        "ulysses": {"A.actor.ulysses_sequence_parallel_size": 2, "critic.ulysses_sequence_parallel_size": 2},
        "tensor parallelism": {"A.rollout.tensor_model_parallel_size": 2},
        "critic": {"algorithm.adv_estimator": "gae", "critic.optim.lr": 1e-3},
    }
    contents = ["model", "optimizer", "hf_model"]
    return {
        "A.model.path": str(tiny_vlm(favoured="calls") if "vision" in features else tiny_caller()),
        "A.actor.use_kl_loss": True,
        "A.actor.checkpoint.save_contents": contents,
        "critic.checkpoint.save_contents": contents,
        "A.rollout.name": "vllm" if uses_vllm else "native",
        "A.rollout.n": 3,
        "A.rollout.calculate_log_probs": True,
        "data.train_files": write_rows(folder / "rows.jsonl", rows),
        "data.max_prompt_length": 450,
        "data.max_response_length": 90,
        "trainer.save_freq": 1,
    } | {key: value for feature in features for key, value in options.get(feature, {}).items()}
