"""Writing a Hugging Face folder."""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from verl_like.data.tokenizer import Tokenizer, generation_defaults
from verl_like.models.families import family_of
from verl_like.models.hub import SIDE_FILES
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights, published_weights, stored_buffers

SHARD_BYTES = 5 * 10**9
# These count layers that predict further tokens. transformers does not build them, so an export has none.
PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def copy_side_files(source: ModelSource, target: Path) -> None:
    """Tokenizer, template, generation defaults and model code, as they are: rebuilding them loses stop ids."""
    target.mkdir(parents=True, exist_ok=True)
    for pattern in SIDE_FILES:
        for path in source.folder().glob(pattern):
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
    if source.chat_template:  # this file takes precedence over the tokenizer's settings
        (target / "chat_template.jinja").write_text(source.chat_template)
    stop_ids = _widened_stop_ids(source.folder(), source.trust_remote_code, source.chat_template)
    if stop_ids:
        defaults = generation_defaults(source.folder()) | {"eos_token_id": stop_ids}
        defaults.pop("_from_model_config", None)  # it would let config.json's single EOS win
        (target / "generation_config.json").write_text(json.dumps(defaults, indent=2) + "\n")


@cache
def _widened_stop_ids(folder: Path, trust_remote_code: bool, chat_template: str | None) -> list[int]:
    """All stop ids, if the model's files lack the token that ends a turn, as a base model's do. Otherwise none."""
    try:
        tokenizer = Tokenizer(folder, trust_remote_code, chat_template)
    except Exception:  # a critic needs no tokenizer, and transformers may raise anything where there is none
        return []
    added = [token_id for token_id in tokenizer.stop_ids if token_id not in tokenizer.declared_stop_ids]
    return [*added, *tokenizer.declared_stop_ids] if added else []


def write_config(model: Any, dtype: torch.dtype, folder: Path) -> None:
    config = json.loads(model.config.to_json_string())
    name = type(model).__name__
    if hasattr(model, "score"):  # some critics have no class of their own
        name = re.sub(r"(ForConditionalGeneration|ForCausalLM|LMHeadModel)$", "ForTokenClassification", name)
    for part in (config, *(config[key] for key in model.config.sub_configs if config.get(key))):
        part["dtype"] = str(dtype).removeprefix("torch.")
    text = config.get("text_config", config)
    text |= family_of(model.config).published_fields(model.config.get_text_config())
    text |= {field: 0 for field in PREDICTION_LAYERS if field in text}
    config["architectures"] = [name]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_weights(model: Any, weights: Weights, dtype: torch.dtype, folder: Path) -> None:
    """Write `weights`, given by their names in memory, holding one file's worth at a time."""
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = 0
    total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(files)}.part", metadata={"format": "pt"})
        files.append(list(pending))
        pending.clear()

    buffers = stored_buffers(model)  # they keep their type: a router's bias needs float32
    converted = ((name, tensor if name in buffers else tensor.to(dtype)) for name, tensor in weights)
    for name, tensor in published_weights(model, converted):
        if pending_bytes >= SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor.to("cpu", copy=True).contiguous()
        pending_bytes += pending[name].nbytes
        total_bytes += pending[name].nbytes
    flush()
    _name_files(files, total_bytes, folder)
    write_config(model, dtype, folder)


def _name_files(files: list[list[str]], total_bytes: int, folder: Path) -> None:
    """Their names hold their number, which is known only at the end. `files` lists the tensors of each."""
    if len(files) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2) + "\n")
