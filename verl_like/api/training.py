"""`verl_like.train` and `verl_like.sft`."""

import contextlib
import difflib
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from verl_like.api.arguments import Arguments
from verl_like.api.methods import REINFORCEMENT, SUPERVISED, Method
from verl_like.api.session import session, showing_messages
from verl_like.config.interpolation import DEFAULT_FOLDER
from verl_like.errors import InputError

Metrics = dict[str, float]
Callback = Callable[[int, Metrics], object]
PathLike = str | os.PathLike[str]
LAST_STEP_ONLY = 10**9  # as a frequency


@dataclass(frozen=True)
class Result:
    """What a run has left."""

    folder: Path
    step: int = 0  # the last that was done
    model_path: Path | None = None  # a Hugging Face folder; None if the run saved none
    checkpoint: Path | None = None  # the newest `global_step_N`
    stopped: bool = False  # by the callback
    metrics: dict[int, Metrics] = field(default_factory=dict, repr=False)  # by step, of this call

    def curve(self, name: str) -> dict[int, float]:
        """One metric, such as `critic/score/mean`, by step."""
        curve = {step: metrics[name] for step, metrics in self.metrics.items() if name in metrics}
        if not curve:
            names = {other for metrics in self.metrics.values() for other in metrics}
            raise KeyError(f"No step has {name}. The nearest names are {difflib.get_close_matches(name, names, 3, 0)}.")
        return curve


def train(
    model: PathLike | None = None,
    train_data: Any = None,
    reward: Any = None,
    *,
    val_data: Any = None,
    reward_weights: Sequence[float] | None = None,
    tools: Any = None,
    agent: Any = None,
    environment: Any = None,
    output_dir: PathLike | None = None,
    callback: Callback | None = None,
    keep_workers: bool = True,
    **settings: Any,
) -> Result:
    """Train with PPO, GRPO or one of their family, as `python -m trainer.main_ppo` does.

    Args:
        model: A Hugging Face folder or hub id.
        train_data: A `datasets.Dataset`, a DataFrame, a list of dicts, or the names of files.
        reward: A function, a list of functions whose scores are added, or `"FILE.py:NAME"`. Without it, each row's
            data source chooses a built-in scorer.
        val_data: Like `train_data`. It is validated before the first step and after the last.
        reward_weights: One for each reward function.
        tools: Functions that the model may call, each with type hints and a docstring. Or the name of a file of tools.
        agent: `run(client, row)`, which calls the policy through an OpenAI client and returns the episode's reward.
        environment: A class with `reset(row)` and `step(action)`. It, like `agent`, may also be `"FILE.py:NAME"`.
        output_dir: The run's folder. A run that is already in it is resumed. By default each call gets a new one.
        callback: Called with each step's number and metrics. If it returns True, the run saves and stops.
        keep_workers: Leave the workers idle for the next call, which then starts in seconds. `shutdown` ends them.
        settings: Those of docs/settings.md: by their last part (`lr=1e-6`), nested (`trainer={"test_freq": 5}`) or
            whole (`**{"critic.optim.lr": 1e-5}`).

    Raises:
        InputError: A setting, a row or a function is wrong. `RunError`, its base, is any other failure.
    """
    arguments = _common_arguments(REINFORCEMENT, model, train_data, val_data, output_dir)
    arguments.add_reward(reward, reward_weights)
    arguments.add_tools(tools)
    arguments.add_agent(agent, environment)
    arguments.add_settings(settings)
    defaults: dict[str, Any] = {
        "trainer.save_freq": LAST_STEP_ONLY,
        "actor_rollout_ref.actor.checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
    }
    if arguments.value_of("data.val_files"):
        defaults["trainer.test_freq"] = LAST_STEP_ONLY
    else:
        defaults |= {"data.val_files": [], "trainer.val_before_train": False}
    return _run(REINFORCEMENT, defaults, arguments, callback, keep_workers)


def sft(
    model: PathLike | None = None,
    train_data: Any = None,
    *,
    val_data: Any = None,
    output_dir: PathLike | None = None,
    callback: Callback | None = None,
    keep_workers: bool = True,
    **settings: Any,
) -> Result:
    """Fine-tune on chats, or on pairs of a prompt and a response, as `python -m trainer.main_sft` does.

    The arguments and the result are those of `train`. `val_data` is validated after the last step.
    """
    arguments = _common_arguments(SUPERVISED, model, train_data, val_data, output_dir)
    arguments.add_settings(settings)
    return _run(SUPERVISED, {}, arguments, callback, keep_workers)


def _common_arguments(method: Method, model: Any, train_data: Any, val_data: Any, output_dir: Any) -> Arguments:
    arguments = Arguments(method.dialect)
    if isinstance(model, Mapping):  # SFT has a group of settings of that name
        arguments.add_settings({"model": model})
    else:
        arguments.add_model(model)
    arguments.add_data("data.train_files", "train_data", train_data)
    arguments.add_data("data.val_files", "val_data", val_data)
    if output_dir is not None:
        arguments.add_settings({"trainer.default_local_dir": output_dir})
    return arguments


def _run(
    method: Method, defaults: dict[str, Any], arguments: Arguments, callback: Callback | None, keep_workers: bool
) -> Result:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the step and its metrics, not {type(callback).__name__}.")
    defaults = defaults | {"data.train_files": []}
    if "ipykernel" in sys.modules:  # a notebook is read by a person, although it is no terminal
        defaults["trainer.console"] = "table"
    if not arguments.value_of("trainer.default_local_dir"):
        arguments.settings["trainer.default_local_dir"] = _new_folder()
    steps = _Steps(callback)
    with showing_messages(), contextlib.ExitStack() as stack:
        config = method.load(defaults | arguments.settings)
        folder = Path(config.trainer.folder).expanduser().resolve()
        if config.trainer.dry_run == "config":
            return Result(folder)
        from verl_like.trainer.run import execute

        pools = stack.enter_context(session(keep_workers))
        inputs = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())) if config.trainer.dry_run else folder / "inputs"
        )
        stored = execute(arguments.complete(config, inputs), method.job_class(), pools, steps.record)
    if steps.error:
        raise steps.error
    return Result(
        folder=stored.folder,
        step=max(steps.metrics, default=stored.checkpoint_step),
        model_path=_model_in(stored.checkpoint),
        checkpoint=stored.checkpoint,
        stopped=steps.stopped,
        metrics=steps.metrics,
    )


def _new_folder() -> str:
    """Running a cell again must train again, and not find its own finished run."""
    return f"{DEFAULT_FOLDER}/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def _model_in(checkpoint: Path | None) -> Path | None:
    if checkpoint is None:
        return None
    folder = checkpoint / "actor/huggingface"
    return folder if any(folder.glob("*.safetensors")) else None


@dataclass
class _Steps:
    """Keeps each step's metrics, and shows them to the user's callback."""

    callback: Callback | None
    metrics: dict[int, Metrics] = field(default_factory=dict)
    stopped: bool = False
    error: Exception | None = None  # the callback's. It is raised once the run has saved.

    def record(self, step: int, metrics: Metrics) -> bool:
        self.metrics[step] = {name: float(value) for name, value in metrics.items()}
        if self.callback is None:
            return False
        try:
            answer = self.callback(step, dict(self.metrics[step]))
        except Exception as error:
            self.error = error
            return True
        # Not just any true value: `lambda step, metrics: plt.plot(...)` returns a list.
        self.stopped = isinstance(answer, bool | np.bool_) and bool(answer)
        return self.stopped
