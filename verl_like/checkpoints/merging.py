"""From a checkpoint's actor or critic, ours or verl's, to a Hugging Face folder."""

import itertools
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from verl_like.checkpoints.damage import refuse_damaged_role
from verl_like.checkpoints.run_folder import RunFolder
from verl_like.errors import InputError, RunError
from verl_like.models import export, lora
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights, in_memory_names, open_weights, stored_buffers
from verl_like.sharded import tensor_store, verl_shards

log = logging.getLogger(__name__)
LACKS_BUFFERS = (
    "%s lacks %d tensor(s) that are never trained, such as %s, so the export lacks them too. Resume the run and save "
    "again, or copy them from the model that the run began with."
)


def role_folder(given: Path) -> Path:
    """The folder with the weights. A checkpoint stands for its actor, and a run for its newest checkpoint.

    verl's SFT trainers have no `actor` folder, so scripts for them name the checkpoint itself.
    """
    folder = given.expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Give a checkpoint, such as global_step_100/actor.")
    checkpoints = list(RunFolder(folder).steps().values())
    if checkpoints:
        folder = checkpoints[-1]
        log.info("Taking the run's newest checkpoint, %s.", folder)
    candidates = [folder, folder / "actor"]
    if folder.name == "huggingface":
        candidates.append(folder.parent)
    for candidate in candidates:
        if _is_ours(candidate) or any(candidate.glob(verl_shards.PATTERN)):
            refuse_damaged_role(candidate)
            return candidate
    if any(folder.glob("*.safetensors")):
        raise InputError(f"{folder} is a Hugging Face folder already, and can be used as it is.")
    raise InputError(f"{folder} holds no weights. Give a folder such as global_step_100/actor.")


def write_model(
    folder: Path,
    target: Path,
    dtype: str | None,
    lora_form: str,
    trust_remote_code: bool,
    described_by: str | None = None,
) -> None:
    if any(target.glob("*.safetensors")):
        raise InputError(f"{target} holds a model already. Remove it, or give another folder.")
    try:
        if lora_form == "adapter":
            _copy_adapter(folder, target)
        else:
            merge(folder, target, dtype, trust_remote_code, described_by)
    except OSError as error:
        raise RunError(f"{target} cannot be written: {error}.") from None


def merge(
    folder: Path,
    target: Path,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    described_by: str | None = None,
) -> None:
    """`dtype` defaults to that of the stored weights. `described_by` is a model, for a checkpoint without a config."""
    described = _folder_with_config(folder, described_by)
    recorded = json.loads((described / "config.json").read_text())
    architectures = recorded.get("architectures") or [""]
    is_critic = architectures[0].endswith("ForTokenClassification")
    adapter = lora.Lora(path=folder / lora.ADAPTER_FOLDER) if _has_adapter(folder) else None
    source = ModelSource(str(described.resolve()), "--local_dir", trust_remote_code, values=is_critic, lora=adapter)
    model = source.trainable()

    stored = iter(_our_weights(folder, model) if _is_ours(folder) else _verls_weights(folder, model))
    first_name, first_tensor = next(stored)
    if dtype is None and _is_ours(folder):
        dtype = recorded["dtype"]  # frozen weights may be narrower than the trained ones, whose type this is
    target_type = getattr(torch, dtype) if dtype else first_tensor.dtype
    weights = lora.merged(model, itertools.chain([(first_name, first_tensor)], stored), target_type)
    export.copy_side_files(source, target)
    export.write_weights(model, weights, target_type, target)


def compare(folder: Path, merged: Path, other: Path) -> None:
    """`merged` came from `folder`. It must equal `other` at the precision of the coarser of the two."""
    ours = open_weights(ModelSource(str(merged.resolve()), "--local_dir").weight_files())
    theirs = open_weights(ModelSource(str(other.resolve()), "--test_hf_dir").weight_files())
    for name, stored in ours.items():
        if name not in theirs or not _agree(stored[...], theirs[name][...], _has_adapter(folder)):
            raise RunError(f"{name} in {other} is missing, or differs from the checkpoint.")


def _agree(expected: torch.Tensor, actual: torch.Tensor, has_adapter: bool) -> bool:
    if expected.shape != actual.shape:
        return False
    coarser = min(expected.dtype, actual.dtype, key=lambda dtype: dtype.itemsize)
    tolerance = torch.finfo(coarser).eps if has_adapter else 0.0  # a merged adapter may have been rounded up or down
    return torch.allclose(actual.to(coarser).float(), expected.to(coarser).float(), rtol=tolerance, atol=0)


def _is_ours(folder: Path) -> bool:
    return (folder / "state").is_dir()


def _has_adapter(folder: Path) -> bool:
    return (folder / lora.ADAPTER_FOLDER).exists()


def _folder_with_config(folder: Path, described_by: str | None) -> Path:
    for candidate in (folder / "huggingface", folder):
        if (candidate / "config.json").exists():
            return candidate
    if described_by is None:
        raise InputError(
            f"{folder} has no huggingface/config.json. Name the run's starting model with --hf_model_path."
        )
    source = ModelSource(str(Path(described_by).expanduser()), "--hf_model_path")
    if not (source.folder() / "config.json").exists():
        raise InputError(f"--hf_model_path: {described_by} has no config.json.")
    return source.folder()


def _copy_adapter(folder: Path, target: Path) -> None:
    if not _has_adapter(folder):
        raise InputError(f"{folder} has no {lora.ADAPTER_FOLDER}, so there is no adapter to export.")
    shutil.copytree(folder / lora.ADAPTER_FOLDER, target, dirs_exist_ok=True)


def _our_weights(folder: Path, model: Any) -> Weights:
    index = tensor_store.read_index(folder / "state").state_dict_metadata
    buffers = list(stored_buffers(model))
    lacking = [name for name in buffers if f"model.{name}" not in index]
    if lacking:
        log.warning(LACKS_BUFFERS, folder, len(lacking), lacking[0])
    names = [name for name, _ in model.named_parameters()]
    names += [name for name in buffers if name not in lacking]
    for name, tensor in tensor_store.read_each(folder / "state", [f"model.{name}" for name in names]):
        yield name.removeprefix("model."), tensor


def _verls_weights(folder: Path, model: Any) -> Weights:
    shards = verl_shards.open_shards(folder)
    if any("lora_" in name for name in shards):
        raise InputError(f"{folder} holds a LoRA model. Export it with verl's own model_merger.")
    stored = dict(in_memory_names(model, shards))
    names = [name for name, _ in model.named_parameters()] + list(stored_buffers(model))
    missing = [name for name in names if name not in stored]
    if missing:
        raise InputError(f"{folder} has no weight for {missing[0]}.")
    for name in names:
        yield name, stored[name][...]
