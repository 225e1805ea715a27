"""A run's last words: what was learnt, where the model is, and what to run next."""

import shlex
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean

from verl_like.tracking.table import is_supervised
from verl_like.tracking.text import duration, number, one_line
from verl_like.tracking.tracker import Ending, Metrics

TRAINING_CURVES = {
    "critic/score/mean": "reward",
    "actor/distillation/loss": "distillation loss",
    "train/loss": "loss",
    "response_length/mean": "response length",
}
VALIDATION_PATTERNS = ("val-core/*/mean@*", "val/loss")
MOST_AVERAGED_STEPS = 10

Curve = dict[int, float]  # by step


class Summary:
    def __init__(self, first_step: int, total_steps: int, metrics_file: Path | None) -> None:
        self._first_step = first_step
        self._total_steps = total_steps
        self._metrics_file = metrics_file
        self._began = time.monotonic()
        self._supervised = False
        self._training: dict[str, Curve] = defaultdict(dict)
        self._validation: dict[str, Curve] = defaultdict(dict)

    def add(self, step: int, metrics: Metrics) -> None:
        self._supervised = is_supervised(metrics)
        for name, value in metrics.items():
            if name in TRAINING_CURVES:
                self._training[TRAINING_CURVES[name]][step] = value
            elif any(fnmatchcase(name, pattern) for pattern in VALIDATION_PATTERNS):
                self._validation[name][step] = value

    def text(self, ending: Ending) -> str:
        lines = [self._headline(ending)]
        lines += [f"  {name}: {_training_change(curve)}" for name, curve in self._training.items()]
        lines += [f"  {one_line(name)}: {_validation_change(name, curve)}" for name, curve in self._validation.items()]
        if self._total_steps:
            lines += self._next_steps(ending)
        return "\n".join(lines)

    def _headline(self, ending: Ending) -> str:
        taken = duration(time.monotonic() - self._began)
        if not self._total_steps:
            return f"Validated in {taken}."
        verb = "Interrupted" if ending.interrupted else "Finished"
        resumed = f" since resuming at step {self._first_step}" if self._first_step else ""
        return f"{verb} at step {ending.step} of {self._total_steps}, after {taken}{resumed}."

    def _next_steps(self, ending: Ending) -> list[str]:
        checkpoint = ending.checkpoint
        commands = []
        if checkpoint is None or checkpoint.name != f"global_step_{ending.step}":
            lines = ["The model was not saved. To keep it next time, set trainer.save_freq."]
        else:
            model = checkpoint / "actor/huggingface"
            if any(model.glob("*.safetensors")):
                lines = [f"The model is in {_shown(model)}, in Hugging Face's format."]
            else:
                lines = [f"The model is in the checkpoint {_shown(checkpoint)}."]
                target = checkpoint.parent / f"model_step_{ending.step}"
                commands.append(
                    f"model_merger merge --local_dir {_shown(checkpoint / 'actor')} --target_dir {_shown(target)}"
                )
            if self._supervised:
                commands.append(f"main_ppo actor_rollout_ref.model.path={_shown(model)} KEY=VALUE ...")
            else:
                commands.append(f"evaluate {_shown(checkpoint)}")
            if ending.interrupted:
                return [*lines, "To go on, run the same command again."]
        if self._metrics_file:
            commands.append(f"plot {_shown(self._metrics_file.parent)}")
        if commands:
            lines.append("What to run next:")
        return lines + [f"  python -m trainer.{command}" for command in commands]


def _training_change(curve: Curve) -> str:
    """A single step is noisy, so the first few are compared with the last few."""
    values = [curve[step] for step in sorted(curve)]
    if len(values) == 1:
        return number(values[0])
    count = min(max(1, len(values) // 5), MOST_AVERAGED_STEPS)
    change = f"{number(fmean(values[:count]))} -> {number(fmean(values[-count:]))}"
    return change if count == 1 else f"{change} (means of the first and the last {count} steps)"


def _validation_change(name: str, curve: Curve) -> str:
    first = min(curve)
    last = max(curve)
    if first == last:
        return number(curve[last])
    change = f"{number(curve[first])} at step {first} -> {number(curve[last])} at step {last}"
    choose_best = min if name == "val/loss" else max
    best = choose_best(curve, key=curve.__getitem__)
    if curve[best] == curve[last]:
        return change
    return f"{change} (best: {number(curve[best])} at step {best})"


def _shown(path: Path) -> str:
    """As it can be pasted into a shell."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    text = f"./{path}" if str(path).startswith("-") else str(path)
    return one_line(shlex.quote(text))
