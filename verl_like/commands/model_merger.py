"""Export a checkpoint's actor or critic, ours or verl's, as a Hugging Face folder."""

import argparse
import itertools
import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from verl_like.commands.cli import run_command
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


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    folder = options.local_dir.expanduser()
    if options.operation == "merge":
        target = options.target_dir.expanduser()
        if any(target.glob("*.safetensors")):
            raise InputError(f"--target_dir: {target} holds a model already. Remove it, or give another folder.")
        if options.lora == "adapter":
            _copy_adapter(folder, target)
        else:
            merge(folder, target, options.dtype, options.trust_remote_code)
        print(f"Wrote {options.target_dir}.")
        if options.hf_upload_path:
            _upload(target, options.hf_upload_path, options.private)
    else:
        with tempfile.TemporaryDirectory() as merged:
            merge(folder, Path(merged), None, options.trust_remote_code)
            _compare(Path(merged), options.test_hf_dir.expanduser(), (folder / lora.ADAPTER_FOLDER).exists())
        print(f"{options.test_hf_dir} holds the checkpoint's weights.")
    return 0


def merge(folder: Path, target: Path, dtype: str | None = None, trust_remote_code: bool = False) -> None:
    """`dtype` defaults to that of the stored weights."""
    if not (folder / "state").exists() and not any(folder.glob(verl_shards.PATTERN)):
        raise InputError(f"--local_dir: {folder} holds no weights. Give a folder such as global_step_100/actor.")
    described = next((path for path in (folder / "huggingface", folder) if (path / "config.json").exists()), None)
    if described is None:
        raise InputError(f"--local_dir: {folder} has no huggingface/config.json.")
    recorded = json.loads((described / "config.json").read_text())
    values = (recorded.get("architectures") or [""])[0].endswith("ForTokenClassification")
    adapter = lora.Lora(path=folder / lora.ADAPTER_FOLDER) if (folder / lora.ADAPTER_FOLDER).exists() else None
    source = ModelSource(str(described.resolve()), "--local_dir", trust_remote_code, values=values, lora=adapter)
    model = source.trainable()
    stored = iter(_stored_weights(folder, model))
    first = next(stored)
    # In ours, frozen weights may be narrower than the trained ones, whose type the config records.
    dtype = dtype or (recorded["dtype"] if (folder / "state").exists() else None)
    target_type = getattr(torch, dtype) if dtype else first[1].dtype
    weights = lora.merged(model, itertools.chain([first], stored), target_type)
    try:
        export.copy_side_files(source, target)
        export.write_weights(model, weights, target_type, target)
    except OSError as error:
        raise RunError(f"--target_dir: {target} cannot be written: {error}.") from None


def _copy_adapter(folder: Path, target: Path) -> None:
    if not (folder / lora.ADAPTER_FOLDER).exists():
        raise InputError(f"--lora=adapter: {folder} has no {lora.ADAPTER_FOLDER}.")
    try:
        shutil.copytree(folder / lora.ADAPTER_FOLDER, target, dirs_exist_ok=True)
    except OSError as error:
        raise RunError(f"--target_dir: {target} cannot be written: {error}.") from None


def _stored_weights(folder: Path, model: Any) -> Weights:
    names = [name for name, _ in model.named_parameters()]
    buffers = list(stored_buffers(model))
    if (folder / "state").exists():
        index = tensor_store.read_index(folder / "state").state_dict_metadata
        if lacking := [name for name in buffers if f"model.{name}" not in index]:
            log.warning(LACKS_BUFFERS, folder, len(lacking), lacking[0])
        names += [name for name in buffers if name not in lacking]
        stored = tensor_store.read_each(folder / "state", [f"model.{name}" for name in names])
        yield from ((name.removeprefix("model."), tensor) for name, tensor in stored)
        return
    shards = verl_shards.open_shards(folder)
    if any("lora_" in name for name in shards):
        raise InputError(f"{folder} holds a LoRA model. Export it with verl's own model_merger.")
    names += buffers
    found = dict(in_memory_names(model, shards))
    if missing := [name for name in names if name not in found]:
        raise InputError(f"{folder} has no weight for {missing[0]}.")
    yield from ((name, found[name][...]) for name in names)


def _compare(merged: Path, other: Path, has_adapter: bool) -> None:
    """At the precision of the coarser of the two. A merged adapter may have been rounded up or down."""
    ours, theirs = (
        open_weights(ModelSource(str(path.resolve()), "--test_hf_dir").weight_files()) for path in (merged, other)
    )
    for name, stored in ours.items():
        pair = [stored[...], theirs[name][...] if name in theirs else torch.empty(0)]
        coarser = min((tensor.dtype for tensor in pair), key=lambda dtype: dtype.itemsize)
        expected, found = (tensor.to(coarser).float() for tensor in pair)
        tolerance = torch.finfo(coarser).eps if has_adapter else 0.0
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=tolerance, atol=0):
            raise RunError(f"{name} in {other} is missing, or differs from the checkpoint.")


def _upload(folder: Path, repository: str, private: bool) -> None:
    from huggingface_hub import HfApi

    try:
        HfApi().create_repo(repository, private=private, exist_ok=True)
        HfApi().upload_folder(repo_id=repository, folder_path=folder)
    except Exception as error:
        raise RunError(f"--hf_upload_path: the upload failed, and {folder} is kept: {error}") from None


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--backend", choices=["fsdp"], default="fsdp")
    shared.add_argument("--local_dir", type=Path, required=True, help="a folder such as global_step_100/actor")
    shared.add_argument("--trust-remote-code", action="store_true")
    for name in ("--tie-word-embedding", "--is-value-model", "--use_cpu_initialization"):
        shared.add_argument(name, action="store_true", help="no effect: the checkpoint's config decides")
    parser = argparse.ArgumentParser(prog="python -m trainer.model_merger", description=__doc__)
    operations = parser.add_subparsers(dest="operation", required=True)
    merging = operations.add_parser("merge", parents=[shared], help="write the folder")
    merging.add_argument("--target_dir", type=Path, required=True)
    merging.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: as stored")
    merging.add_argument("--lora", choices=["merged", "adapter"], default="merged", help="the form of a LoRA model")
    merging.add_argument("--hf_upload_path", help="also upload to this repository of the hub")
    merging.add_argument("--private", action="store_true")
    testing = operations.add_parser("test", parents=[shared], help="compare with an existing folder")
    testing.add_argument("--test_hf_dir", type=Path, required=True)
    return parser


if __name__ == "__main__":
    run_command(main)
