"""Whether SGLang is there, and whether it can do what the settings ask."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

from packaging.requirements import Requirement

from verl_like.config.rollout import RolloutConfig
from verl_like.errors import InputError
from verl_like.planning.plan import EnginePlan, Hardware, ModelShape
from verl_like.planning.settings import ROLLOUT

TESTED_VERSION = "0.5.12"
# The arguments of the server that correctness, or the privacy of its socket, rests on.
RESERVED_ARGUMENTS = {
    "model_path", "json_model_override_args", "load_format", "device", "dtype", "quantization", "context_length",
    "tp_size", "pp_size", "dp_size", "nnodes", "base_gpu_id", "host", "port", "api_key", "tokenizer_worker_num",
    "skip_tokenizer_init", "sampling_backend", "speculative_algorithm", "incremental_streaming_output",
    "enable_memory_saver", "allow_auto_truncate",
}  # fmt: skip
PRINT_VERSION = "import importlib.metadata as metadata; print(metadata.version('sglang'))"


def server_python(config: RolloutConfig) -> str | None:
    """The one that is named, or else this one if SGLang can run in it."""
    if not config.sglang_python:
        return sys.executable if _runs_here() else None
    python = shutil.which(os.path.expanduser(config.sglang_python))
    if not python:
        raise InputError(f"{ROLLOUT}.sglang_python={config.sglang_python}: there is no such program.")
    return os.path.abspath(python)  # a virtual environment's Python is a link, which must not be followed


def _runs_here() -> bool:
    """SGLang asks for one version of transformers, and does not start with others."""
    try:
        requirements = [Requirement(text) for text in importlib.metadata.requires("sglang") or ()]
    except importlib.metadata.PackageNotFoundError:
        return False
    installed = importlib.metadata.version("transformers")
    return all(installed in each.specifier for each in requirements if each.name == "transformers")


def chooses_sglang(config: RolloutConfig, notes: list[str]) -> bool:
    """If not, the notes say which settings have no effect."""
    python = server_python(config) if config.name == "sglang" else None
    if python:
        version = _version_in(python)
        untested = "" if version == TESTED_VERSION else f" Only {TESTED_VERSION} has been tested."
        notes.append(f"Engine: SGLang {version}, run by {python}.{untested}")
        return True
    if config.name == "sglang":
        notes.append(
            f"{ROLLOUT}.name=sglang: SGLang is not installed with the transformers that it needs, so the default "
            f"engine runs. To use SGLang, set {ROLLOUT}.sglang_python."
        )
    for key, value in (("sglang_python", config.sglang_python), ("engine_kwargs.sglang", config.engine_kwargs.sglang)):
        if value:
            notes.append(f"No effect: {ROLLOUT}.{key} (the engine is not SGLang).")
    return False


def _version_in(python: str) -> str:
    result = subprocess.run([python, "-c", PRINT_VERSION], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise InputError(f"{ROLLOUT}.sglang_python={python}: SGLang is not installed there.")
    return result.stdout.strip()


def check_for_sglang(config: RolloutConfig, hardware: Hardware, shape: ModelShape, plan: EnginePlan) -> None:
    for name in sorted(config.engine_kwargs.given_to_sglang.keys() & RESERVED_ARGUMENTS):
        raise InputError(f"{ROLLOUT}.engine_kwargs.sglang.{name} is set by the trainer; use the keys under {ROLLOUT}.")
    for key, section in ((ROLLOUT, config), (f"{ROLLOUT}.val_kwargs", config.val_kwargs)):
        if section.repetition_penalty not in (None, 1):
            raise InputError(f"{key}.repetition_penalty: SGLang does not apply it to the prompt. Use another engine.")
    if hardware.ranks_per_node % plan.tensor_parallel:
        raise InputError(
            f"{ROLLOUT}.tensor_model_parallel_size={plan.tensor_parallel}: an SGLang engine must lie within one node, "
            f"and each has {hardware.ranks_per_node} ranks."
        )
    if plan.max_length > (shape.traits.rotary_threshold or plan.max_length):
        raise InputError(
            f"{ROLLOUT}.name=sglang: beyond {shape.traits.rotary_threshold} tokens, SGLang may scale this model's "
            "rotary frequencies otherwise than the trainer. Use shorter sequences, or another engine."
        )
    if shape.delta.layers:
        raise InputError(f"{ROLLOUT}.name=sglang: the plan cannot size SGLang's recurrent states. Use another engine.")
