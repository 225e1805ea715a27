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

ADAPTER_FOLDER = "lora_adapter"
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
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
        if config.lora_rank:
            return cls(config.lora_rank, config.lora_alpha, config.target_modules, config.exclude_modules)
        return None

    def peft_config(self, key: str) -> Any:
        from peft import LoraConfig

        if self.path is None:
            alpha = int(self.alpha) if self.alpha % 1 == 0 else self.alpha  # peft's files have a whole number
            return LoraConfig(r=self.rank, lora_alpha=alpha)
        try:
            stored = json.loads((self.path / CONFIG_FILE).read_text("utf-8-sig"))
            _check_stored_config(stored)
            return LoraConfig(
                r=stored["r"],
                lora_alpha=stored["lora_alpha"],
                use_rslora=bool(stored.get("use_rslora")),
                rank_pattern=stored.get("rank_pattern") or {},
                alpha_pattern=stored.get("alpha_pattern") or {},
            )
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{key}.lora_adapter_path: {self.path / CONFIG_FILE} cannot be used: {error}.") from None

    def stored(self, key: str) -> dict[str, Tensor]:
        """The tensors of a stored adapter. A fresh one has none."""
        if self.path is None:
            return {}
        try:
            tensors = load_file(self.path / WEIGHTS_FILE)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{key}.lora_adapter_path: {self.path / WEIGHTS_FILE} cannot be read: {error}.") from None
        return {name.removeprefix(STORED_PREFIX): tensor for name, tensor in tensors.items()}

    def layers_among(self, names: list[str], key: str) -> list[str]:
        """Which of the model's linear layers get an adapter."""
        if self.path is not None:
            return self._stored_layers_among(names, key)
        try:
            chosen = [name for name in names if _matches(self.targets, name) and not _matches(self.excluded, name)]
        except re.error as error:
            raise InputError(f"{key}.target_modules or exclude_modules is no regular expression: {error}.") from None
        if not chosen:
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(f"{key}.target_modules={self.targets} leaves no linear layer. The model has {kinds}.")
        return chosen

    def _stored_layers_among(self, names: list[str], key: str) -> list[str]:
        stored_layers = {name.partition(".lora_")[0] for name in self.stored(key) if ".lora_" in name}
        foreign = stored_layers - set(names)
        if foreign:
            raise InputError(f"{key}.lora_adapter_path has {min(foreign)}, which is no trained linear layer here.")
        return [name for name in names if name in stored_layers]


def _check_stored_config(stored: dict[str, Any]) -> None:
    for feature in UNSUPPORTED:
        if stored.get(feature):
            raise ValueError(f"it uses {feature}, which is not supported")
    if stored.get("bias", "none") != "none":
        raise ValueError("it uses bias, which is not supported")
    if not stored["lora_alpha"]:
        raise ValueError("its lora_alpha is 0")


def _matches(patterns: str | tuple[str, ...] | None, name: str) -> bool:
    """A list holds endings of names. A single text is an ending too, or else a regular expression."""
    if isinstance(patterns, str):
        return _has_ending(name, patterns) or re.fullmatch(patterns, name) is not None
    return any(_has_ending(name, ending) for ending in patterns or ())


def _has_ending(name: str, ending: str) -> bool:
    return ending in ("all-linear", name) or name.endswith("." + ending)


def add_adapter(model: Any, lora: Lora, key: str, head: nn.Module, train_head: bool) -> None:
    """Freezes all but the adapter. Layers that are frozen already get none."""
    from peft import inject_adapter_in_model

    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module is not head
        and module.weight.requires_grad
        and not type(module).__name__.endswith("Router")  # Llama 4's gives more than its product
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
    waiting: list[Tensor] = []  # a layer's base weight and its A, until its B comes
    for name, tensor in weights:
        if name.endswith((".base_layer.weight", ".lora_A.default.weight")):
            waiting.append(tensor.float())
        elif name.endswith(".lora_B.default.weight"):
            layer = name.partition(".lora_B.")[0]
            base, lora_a = waiting
            waiting = []
            scale = model.get_submodule(layer).scaling["default"]
            weight = base.addmm(tensor.float(), lora_a, alpha=scale)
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
    has_value_head = any(".lora_" not in name for name in trained)
    config.task_type = "TOKEN_CLS" if has_value_head else "CAUSAL_LM"
    config.save_pretrained(folder)
