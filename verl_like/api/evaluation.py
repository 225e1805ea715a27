"""`verl_like.evaluate`, and the command of that name."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from verl_like.api.arguments import Arguments
from verl_like.api.methods import REINFORCEMENT
from verl_like.api.pass_rates import Evaluation
from verl_like.api.session import session, showing_messages
from verl_like.config import Config, load_config
from verl_like.config.secrets import HIDDEN
from verl_like.config.tree import fields, flatten
from verl_like.config.verl_keys import PPO
from verl_like.errors import InputError

ROLLOUT = "actor_rollout_ref.rollout."
MODEL = "actor_rollout_ref.model."
# What a checkpoint's run has to say about the prompts, the reward and generation.
TAKEN = ("data.", "reward.", MODEL, ROLLOUT, "actor_rollout_ref.actor.fsdp_config.dtype")
OF_A_SEPARATE_POOL = (ROLLOUT + "nnodes", ROLLOUT + "n_gpus_per_node")  # an evaluation has only one pool


def evaluate(
    model: str | os.PathLike[str],
    val_data: Any = None,
    reward: Any = None,
    *,
    samples: int = 8,
    solved_from: float = 1.0,
    reward_weights: Sequence[float] | None = None,
    tools: Any = None,
    agent: Any = None,
    environment: Any = None,
    keep_workers: bool = True,
    **settings: Any,
) -> Evaluation:
    """Estimate pass@k, as `python -m trainer.evaluate` does. The other arguments are those of `train`.

    Args:
        model: A Hugging Face folder or hub id, a checkpoint, or a dump's `.jsonl`. A checkpoint brings the data and
            the settings of its run, but not the functions that were given to `train`.
        samples: Responses for each prompt.
        solved_from: The least `acc`, or else score, with which a response passes.
    """
    arguments = Arguments(PPO)
    arguments.add_data("data.val_files", "val_data", val_data)
    arguments.add_reward(reward, reward_weights)
    arguments.add_tools(tools)
    arguments.add_agent(agent, environment)
    arguments.add_settings(settings)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a folder, a hub id or a dump, not {type(model).__name__}.")
    with showing_messages():
        return evaluated(os.fspath(model), arguments, samples, solved_from, lambda: session(keep_workers))


def evaluated(
    model: str,
    arguments: Arguments,
    samples: int,
    solved_from: float,
    pool_source: Callable[[], AbstractContextManager[Any]],
    may_exit: bool = False,
) -> Evaluation:
    """`pool_source` is called only if responses must be generated."""
    from verl_like.results.dump_reader import read_dump

    path = Path(model).expanduser()
    if path.suffix == ".jsonl":
        return Evaluation.of(read_dump(path), solved_from, {})
    if samples < 1:
        raise InputError("The number of samples must be 1 or more.")
    from verl_like.trainer.run import execute

    metrics: dict[str, float] = {}

    def keep_metrics(step: int, validation: dict[str, float]) -> bool:
        metrics.update(validation)
        return False

    with tempfile.TemporaryDirectory() as folder:
        config = _config(model, samples, arguments.settings, folder)
        config = arguments.complete(config, Path(folder, "inputs"))
        with pool_source() as pools:
            stored = execute(config, REINFORCEMENT.job_class(), pools, keep_metrics, may_exit)
        dump = Path(config.trainer.validation_data_dir or folder).expanduser() / f"{stored.checkpoint_step}.jsonl"
        return Evaluation.of(read_dump(dump), solved_from, metrics)


def _config(model: str, samples: int, overrides: dict[str, Any], folder: str) -> Config:
    checkpoint = Path(model).expanduser()
    if (checkpoint / "state.json").exists():
        settings = _settings_of_run(checkpoint)
        _refuse_hidden(settings, overrides)
        settings |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(checkpoint)}
    else:
        settings = {MODEL + "path": model, "trainer.resume_mode": "disable"}
    for name in ("temperature", "top_k", "top_p"):  # sample as training does
        key = ROLLOUT + name
        default = settings.get(key, fields()[key].default)
        settings[f"{ROLLOUT}val_kwargs.{name}"] = overrides.get(key, default)
    settings |= {
        f"{ROLLOUT}val_kwargs.n": samples,
        f"{ROLLOUT}val_kwargs.do_sample": True,
        "trainer.default_local_dir": folder,
        "trainer.validation_data_dir": folder,
        "trainer.logger": [],
    }
    config = load_config(settings | overrides | {"trainer.val_only": True})
    if config.trainer.dry_run:
        raise InputError("trainer.dry_run does not apply to an evaluation.")
    return config


def _refuse_hidden(recorded: dict[str, Any], overrides: dict[str, Any]) -> None:
    given_again = {PPO.canonical(key.lstrip("+")) for key in overrides}
    for key, value in recorded.items():
        if HIDDEN in str(value) and key.lstrip("+") not in given_again:
            raise InputError(f"{key} is a secret, so the checkpoint does not hold it. Give it again, as {key}=VALUE.")


def _settings_of_run(checkpoint: Path) -> dict[str, Any]:
    from verl_like.checkpoints.state import State

    recorded = dict(flatten(State.read(checkpoint).settings))
    is_of_sft = "data.messages_key" in recorded
    settings = {}
    for key, value in recorded.items():
        if key.startswith(MODEL if is_of_sft else TAKEN) and key not in OF_A_SEPARATE_POOL:
            settings[key if key in fields() else f"+{key}"] = value
    return settings
