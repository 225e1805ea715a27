"""Real launches of verl, from the folder that VERL_REFERENCE names: `launches*/*.txt` and the census `keys.tsv`.

A launch has one override a line, under a comment that says where it is from.
"""

import csv
import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.agents import gsm8k_rows, tool_file
from support.launches import kind_of
from support.models import tiny, tiny_caller, tiny_judge
from support.runs import column, toy_rows, train, write_rows
from support.sglang import sglang_python
from support.vision import pictured_rows, tiny_vlm
from verl_like.commands.cli import parse_settings
from verl_like.config import load_config
from verl_like.errors import InputError

if not os.environ.get("VERL_REFERENCE"):
    pytest.skip("VERL_REFERENCE is not set", allow_module_level=True)

A = "actor_rollout_ref"
REFERENCE = Path(os.environ["VERL_REFERENCE"])
LAUNCHES = sorted(path.stem for path in REFERENCE.glob("launches*/*.txt"))
STAND_IN = """
from verl.utils.dataset import RLHFDataset

class CustomRLHFDataset(RLHFDataset):
    pass

def compute_score(solution_str, **rest):
    score = sum(solution_str.encode()) % 5
    return {"score": score, "acc": score, "accuracy_reward": score, "format_reward": len(solution_str)}

char_count_reward_function = _score_one = compute_score
"""


def arguments_of(name):
    (path,) = REFERENCE.glob(f"launches*/{name}.txt")
    origin, *overrides = path.read_text().splitlines()
    return [*re.findall(r"--config-name=\w+", origin), *overrides]


def scaled_down(name, folder, cleanups, last=()):
    """Another model, data, sizes and paths, and stand-ins for the files that the launch names."""
    config = load_config(parse_settings(arguments_of(name)))
    vision = re.search(r"VL|Qwen3\.5", config.actor_rollout_ref.model.path)
    agents = config.rollout.multi_turn
    model = tiny_vlm() if vision else tiny_caller() if agents.on else tiny()
    rows = write_rows(
        folder / "rows.jsonl",
        gsm8k_rows(pictured_rows(folder, column=config.data.image_key) if vision else toy_rows(8)),
    )
    (folder / "user.py").write_text(STAND_IN)
    prompts = min(config.data.train_batch_size, 2)
    changes = f"""
        {A}.model.path={model} critic.model.path={model} data.train_files={rows} data.val_files={rows}
        data.train_batch_size={prompts} data.gen_batch_size={2 * prompts} {A}.actor.ppo_mini_batch_size=1
        data.max_prompt_length=400 data.max_response_length={90 if agents.on else 8} data.val_max_samples=2
        {A}.rollout.n={min(config.rollout.n, 4)} {A}.rollout.val_kwargs.n={min(config.rollout.val_kwargs.n, 2)}
        reward.custom_reward_function.path={folder}/user.py trainer.default_local_dir={folder}/run
        trainer.nnodes=1 trainer.total_training_steps=2 trainer.logger=console
    """.split()
    if config.data.custom_cls.path:
        changes.append(f"data.custom_cls.path={folder}/user.py")
    if agents.tool_config_path:
        changes.append(
            f"{A}.rollout.multi_turn.tool_config_path={tool_file(folder, 'verl.tools.gsm8k_tool.Gsm8kTool')}"
        )
    if agents.interaction_config_path:
        (folder / "user.yaml").write_text(
            "interaction:\n- class_name: verl.interactions.gsm8k_interaction.Gsm8kInteraction"
        )
        changes.append(f"{A}.rollout.multi_turn.interaction_config_path={folder}/user.yaml")
    if config.reward.reward_model.enable:
        changes.append(f"reward.reward_model.model_path={tiny_judge()}")
    if config.trainer.v1.is_separate:
        changes.append("rollout.n_gpus_per_node=2")
    if hasattr(kind_of(name), "changes"):
        changes += kind_of(name).changes(config, folder, cleanups)
    return parse_settings([*arguments_of(name), *changes, *last])


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_launch_is_accepted(name):
    assert load_config(parse_settings([*arguments_of(name), "trainer.dry_run=config"])).trainer.dry_run == "config"


def test_every_key_that_three_scripts_set_is_known():
    with (REFERENCE / "keys.tsv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file, delimiter="\t")
            if int(row["old_scripts"]) + int(row["new_scripts"]) >= 3
        ]
    problems = []
    for row in rows:
        try:
            load_config(parse_settings([f"{A}.model.path=model", f"{row['key']}={row['example']}"]))
        except InputError as error:
            problems.append(str(error))
    assert len(rows) > 200
    assert [problem for problem in problems if "not a setting" in problem or "it should" in problem] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [*((name, 2) for name in LAUNCHES), ("v061_multiturn_tool", 1), ("v061_multiturn_tool", 3)],
)
def test_a_launch_trains_two_steps(pool, tmp_path, name, count):
    with ExitStack() as cleanups:
        settings = scaled_down(name, tmp_path, cleanups)
        steps = train(pool(count, vllm=vllm_kind(name, load_config(settings), count)), settings)
    assert_trained(name, settings, steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v061_multiturn_tool", "sglang_multiturn_vl"])
def test_a_launch_trains_on_sglang_itself(pool, tmp_path, messages, name):
    own = [f"{A}.rollout.sglang_python={sglang_python()}", f"{A}.actor.fsdp_config.dtype=float32"]
    with ExitStack() as cleanups:
        settings = scaled_down(name, tmp_path, cleanups, own)
        steps = train(pool(2), settings)
    assert "Engine: SGLang" in messages.text
    assert_trained(name, settings, steps)
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4


def vllm_kind(name, config, count):
    """vLLM keeps its process groups for good, so each kind of engine needs a pool of its own."""
    tensor_parallel = config.rollout.tensor_model_parallel_size
    if config.rollout.name != "vllm" and tensor_parallel == 1:
        return 0
    size = 2 if count == 2 <= tensor_parallel else 1
    return f"{size} with experts" if "moe" in name else size


def assert_trained(name, settings, steps):
    config = load_config(settings)
    assert len(column(steps, "actor/grad_norm")) == 2
    alarms = column(steps, "training/rollout_alarm")
    assert alarms == [0, 0] or (alarms == [0] and config.trainer.v1.is_async)  # a batch may have no fresh token
    if config.rollout.multi_turn.tool_config_path:
        assert sum(column(steps, "tools/calc_gsm8k_reward/calls")) > 0
    if hasattr(kind_of(name), "check"):
        kind_of(name).check(steps)
