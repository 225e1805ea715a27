"""`verl_like.export`."""

import os
from pathlib import Path
from typing import Literal

from verl_like.api.session import showing_messages
from verl_like.errors import InputError


def export(
    checkpoint: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    dtype: Literal["float32", "bfloat16"] | None = None,
    lora: Literal["merged", "adapter"] = "merged",
    trust_remote_code: bool = False,
) -> Path:
    """Write a checkpoint, ours or verl's, as a Hugging Face folder, as `python -m trainer.model_merger` does.

    Args:
        checkpoint: A role's folder, such as `global_step_100/critic`. A `global_step_N` folder stands for its actor,
            and a run's folder for its newest checkpoint.
        target: The folder to write, which is also returned. It must not hold a model yet.
        dtype: By default, that of the stored weights.
        lora: Whether a LoRA model is written whole, or only its adapter.
    """
    if dtype not in (None, "float32", "bfloat16"):
        raise InputError(f"dtype={dtype!r} is neither 'float32' nor 'bfloat16'.")
    if lora not in ("merged", "adapter"):
        raise InputError(f"lora={lora!r} is neither 'merged' nor 'adapter'.")
    from verl_like.checkpoints import merging

    folder = Path(target).expanduser()
    with showing_messages():
        merging.write_model(merging.role_folder(Path(checkpoint)), folder, dtype, lora, trust_remote_code)
    return folder.resolve()
