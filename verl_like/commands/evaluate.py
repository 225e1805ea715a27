"""Estimate pass@k of a checkpoint or a Hugging Face folder on data.val_files, or from a dump. No optimizer is built.

A checkpoint of main_ppo brings the settings of its run; KEY=VALUE changes them.
"""

import argparse
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from verl_like.commands.cli import parse_settings, run_command
from verl_like.config.load import fields, flatten, load_config
from verl_like.errors import InputError
from verl_like.results.dump_reader import printable, read_dump

BOOTSTRAP_DRAWS = 2000
# What a checkpoint's run has to say about the prompts, the reward and generation.
TAKEN = (
    "data.",
    "reward.",
    "actor_rollout_ref.model.",
    "actor_rollout_ref.rollout.",
    "actor_rollout_ref.actor.fsdp_config.dtype",
)


def main(arguments: list[str], pool: Any = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.evaluate", description=__doc__)
    parser.add_argument("model", help="a global_step_N folder, a Hugging Face folder or hub id, or a dump's .jsonl")
    parser.add_argument("--samples", type=int, default=8, help="responses per prompt (default: 8)")
    parser.add_argument("--solved-from", type=float, default=1.0, help="the least `acc`, or else score (default: 1)")
    options, overrides = parser.parse_known_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(options.model).expanduser()
        if dump.suffix != ".jsonl":
            status, dump = _generate(options.model, options.samples, parse_settings(overrides), folder, pool)
            if status:
                return status
        print("\n".join(report(read_dump(dump), options.solved_from)))
    return 0


def pass_at(k: int, samples: int, solved: int) -> float:
    """The unbiased estimate (Chen et al., 2021)."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def report(rows: list[dict[str, Any]], solved_from: float) -> Iterator[str]:
    """A response without a score counts as wrong. The intervals come from resampling the prompts."""
    outcomes: dict[str, dict[Any, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        value = row.get("acc", row.get("score"))
        outcomes[str(row.get("data_source", "default"))][row["group"]].append(
            value is not None and value >= solved_from
        )
    for source, by_prompt in outcomes.items():
        groups = list(by_prompt.values())
        most = min(map(len, groups))
        yield f"{printable(source)}: {len(groups)} prompts, {most} responses each"
        draws = np.random.default_rng(0).integers(len(groups), size=(BOOTSTRAP_DRAWS, len(groups)))
        for k in sorted({2**power for power in range(most.bit_length())} | {most}):
            rates = np.array([pass_at(k, len(group), sum(group)) for group in groups])
            low, high = np.quantile(rates[draws].mean(1), [0.025, 0.975])
            yield f"  pass@{k}: {rates.mean():.4f} (95%: {low:.4f} to {high:.4f})"


def _generate(model: str, samples: int, overrides: dict[str, Any], folder: str, pool: Any) -> tuple[int, Path]:
    from verl_like.checkpoints.state import State
    from verl_like.trainer.ppo_job import PpoJob
    from verl_like.trainer.run import run

    path, step = Path(model).expanduser(), 0
    settings: dict[str, Any] = {"actor_rollout_ref.model.path": model, "trainer.resume_mode": "disable"}
    if (path / "state.json").exists():
        state = State.read(path)
        step, recorded = state.progress.step, dict(flatten(state.settings))
        taken = TAKEN[2:3] if "data.messages_key" in recorded else TAKEN  # of SFT, only the model
        settings = {
            "+" * (key not in fields()) + key: value for key, value in recorded.items() if key.startswith(taken)
        }
        settings |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(path)}
    if samples < 1:
        raise InputError("--samples must be 1 or more.")
    rollout = "actor_rollout_ref.rollout."
    sampling = {
        name: settings.get(rollout + name, fields()[rollout + name].default)
        for name in ("temperature", "top_k", "top_p")
    }
    settings |= {
        f"{rollout}val_kwargs.{name}": value for name, value in (sampling | {"n": samples, "do_sample": True}).items()
    }
    settings |= {"trainer.default_local_dir": folder, "trainer.validation_data_dir": folder, "trainer.logger": []}
    config = load_config(settings | overrides | {"trainer.val_only": True})
    if config.trainer.dry_run:
        raise InputError("trainer.dry_run does not apply to an evaluation.")
    return run(config, PpoJob, pool), Path(config.trainer.validation_data_dir or folder).expanduser() / f"{step}.jsonl"


if __name__ == "__main__":
    run_command(main)
