"""Writing a Hugging Face folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from verl_like.models.source import SIDE_FILES, ModelSource
from verl_like.models.transformers_private import checkpoint_names
from verl_like.models.weights import Weights, stored_buffers

SHARD_BYTES = 5 * 10**9


def copy_side_files(source: ModelSource, target: Path) -> None:
    """Tokenizer, template, generation defaults and model code, as they are: rebuilding them loses stop ids."""
    target.mkdir(parents=True, exist_ok=True)
    for pattern in SIDE_FILES:
        for path in source.folder().glob(pattern):
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
    if source.chat_template:  # this file takes precedence over the tokenizer's settings
        (target / "chat_template.jinja").write_text(source.chat_template)


def write_config(model: Any, dtype: torch.dtype, folder: Path) -> None:
    config = json.loads(model.config.to_json_string())
    name = type(model).__name__
    if hasattr(model, "score"):  # a vision model's critic has no class of its own
        name = name.replace("ForConditionalGeneration", "ForTokenClassification")
    for part in (config, *(config[key] for key in model.config.sub_configs)):
        part["dtype"] = str(dtype).removeprefix("torch.")
    config["architectures"] = [name]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_weights(model: Any, weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    """Write `weights`, given by their names in memory, holding one file's worth at a time."""
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(files)}.part", metadata={"format": "pt"})
        files.append(list(pending))
        pending.clear()

    buffers = stored_buffers(model)  # they keep their type: a router's bias needs float32
    cast = ((name, tensor if name in buffers else tensor.to(dtype)) for name, tensor in weights)
    for name, tensor in checkpoint_names(model, cast):
        if size >= SHARD_BYTES:
            flush()
            size = 0
        pending[name] = tensor.to("cpu", copy=True).contiguous()
        size, total = size + pending[name].nbytes, total + pending[name].nbytes
    flush()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")
    write_config(model, dtype, folder)
