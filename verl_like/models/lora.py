"""LoRA adapters (Hu et al., 2021), on peft's layers. They are merged on their way to an engine or an export."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from verl_like.config.roles import ModelConfig
from verl_like.errors import InputError
from verl_like.models.rounding import stochastic_bfloat16

ADAPTER_FOLDER, CONFIG_FILE, WEIGHTS_FILE = "lora_adapter", "adapter_config.json", "adapter_model.safetensors"
STORED_PREFIX = "base_model.model."
# What a stored adapter may not use, because a plain merge would not give its model.
UNSUPPORTED = ("use_dora", "lora_bias", "target_parameters", "layer_replication", "trainable_token_indices")


@dataclass(frozen=True)
class Lora:
    rank: int = 0
    alpha: float = 16
    targets: str | tuple[str, ...] = "all-linear"
    excluded: str | tuple[str, ...] | None = None
    path: Path | None = None  # of a stored adapter, which replaces the rest

    @classmethod
    def of(cls, config: ModelConfig) -> "Lora | None":
        if config.lora_adapter_path:
            return cls(path=Path(config.lora_adapter_path).expanduser().resolve())
        settings = config.lora_rank, config.lora_alpha, config.target_modules, config.exclude_modules
        return cls(*settings) if config.lora_rank else None

    def peft_config(self, key: str) -> Any:
        from peft import LoraConfig

        if self.path is None:
            return LoraConfig(r=self.rank, lora_alpha=int(self.alpha) if self.alpha % 1 == 0 else self.alpha)
        try:
            stored = json.loads((self.path / CONFIG_FILE).read_text("utf-8-sig"))
            used = [name for name in UNSUPPORTED if stored.get(name)]
            if stored.get("bias", "none") != "none":
                used.append("bias")
            if used or not stored["lora_alpha"]:
                raise ValueError(f"it uses {used[0]}, which is not supported" if used else "its lora_alpha is 0")
            patterns = {name: stored.get(name) or {} for name in ("rank_pattern", "alpha_pattern")}
            scale = {"lora_alpha": stored["lora_alpha"], "use_rslora": bool(stored.get("use_rslora"))}
            return LoraConfig(r=stored["r"], **scale, **patterns)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{key}.lora_adapter_path: {self.path / CONFIG_FILE} cannot be used: {error}.") from None

    def stored(self, key: str) -> dict[str, Tensor]:
        if self.path is None:
            return {}
        try:
            return {
                name.removeprefix(STORED_PREFIX): part for name, part in load_file(self.path / WEIGHTS_FILE).items()
            }
        except (OSError, SafetensorError) as error:
            raise InputError(f"{key}.lora_adapter_path: {self.path / WEIGHTS_FILE} cannot be read: {error}.") from None

    def layers_among(self, names: list[str], key: str) -> list[str]:
        if self.path is not None:
            wanted = {name.partition(".lora_")[0] for name in self.stored(key) if ".lora_" in name}
            if foreign := sorted(wanted - set(names)):
                raise InputError(f"{key}.lora_adapter_path has {foreign[0]}, which is no trained linear layer here.")
            return [name for name in names if name in wanted]
        try:
            chosen = [name for name in names if _matches(self.targets, name) and not _matches(self.excluded, name)]
        except re.error as error:
            raise InputError(f"{key}.target_modules or exclude_modules is no regular expression: {error}.") from None
        if not chosen:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(f"{key}.target_modules={self.targets} leaves no linear layer. The model has {kinds}.")
        return chosen


def _matches(patterns: str | tuple[str, ...] | None, name: str) -> bool:
    endings = [patterns] if isinstance(patterns, str) else patterns or ()
    if any(ending in ("all-linear", name) or name.endswith("." + ending) for ending in endings):
        return True
    return isinstance(patterns, str) and bool(re.fullmatch(patterns, name))


def add_adapter(model: Any, lora: Lora, key: str, head: nn.Module, train_head: bool) -> None:
    """Freezes all but the adapter. Layers that are frozen already get none."""
    from peft import inject_adapter_in_model

    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head and module.weight.requires_grad
    ]
    config = lora.peft_config(key)
    config.target_modules = set(lora.layers_among(linear, key))
    inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    if train_head:
        head.requires_grad_(True)
    model.eval()


def base_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def stored_name(name: str) -> str:
    """In peft's files, without their prefix."""
    return re.sub(r"(\.lora_[AB])\.default\.", r"\1.", name)


def initial_value(name: str, shape: torch.Size) -> Tensor:
    """peft's start, drawn so that it depends on the name alone."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(-1, 1, generator=generator) / shape[1] ** 0.5


def merged(model: Any, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The weights of the model without an adapter that computes the same. They must come in the model's order.

    Those that had an adapter are rounded to `dtype`.
    """
    held: list[Tensor] = []
    for name, tensor in weights:
        if name.endswith((".base_layer.weight", ".lora_A.default.weight")):
            held.append(tensor.float())
        elif name.endswith(".lora_B.default.weight"):
            layer = name.partition(".lora_B.")[0]
            base, down = held
            held = []
            weight = base.addmm(tensor.float(), down, alpha=model.get_submodule(layer).scaling["default"])
            if dtype == torch.bfloat16:
                weight = stochastic_bfloat16(weight, seed=zlib.crc32(layer.encode()))
            yield f"{layer}.weight", weight
        else:
            yield base_name(name), tensor


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also changes which parameters ask for gradients, which FSDP has taken note of."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def write_adapter(model: Any, trained: dict[str, Tensor], base: str, folder: Path) -> None:
    """As peft stores one. `trained` are all trained parameters, a critic's head among them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {STORED_PREFIX + stored_name(name): tensor.cpu().contiguous() for name, tensor in trained.items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    config = model.peft_config["default"]
    config.base_model_name_or_path = base
    config.task_type = "CAUSAL_LM" if all(".lora_" in name for name in trained) else "TOKEN_CLS"
    config.save_pretrained(folder)
