"""Weights on their way in and out of a model."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from verl_like.errors import InputError
from verl_like.models import lora
from verl_like.models.families import family_of
from verl_like.models.heads import value_layer
from verl_like.models.quantized import widened
from verl_like.models.source import ModelSource
from verl_like.models.transformers_private import checkpoint_names, converted
from verl_like.parallel.fsdp import gather, own_rows
from verl_like.parallel.offload import local
from verl_like.parallel.rank import Rank

Weights = Iterable[tuple[str, Tensor]]


@torch.no_grad()
def load_weights(model: Any, source: ModelSource, tick: Callable[[], None] = lambda: None) -> None:
    """Fill this rank's shards from the files. At most one tensor is whole at a time; fresh parts are seeded."""
    state = model.state_dict(keep_vars=True)
    targets = {lora.stored_name(lora.base_name(name)): tensor for name, tensor in state.items()}
    adapter = source.lora.stored(source.key) if source.lora else {}
    foreign = adapter.keys() - targets.keys()
    if foreign:
        raise InputError(f"{source.key}.lora_adapter_path has {min(foreign)}, which the model has not.")

    base_weights = read_weights(model, source)
    filled: set[int] = set()
    for name, stored in itertools.chain(adapter.items(), base_weights):
        target = targets[name]
        if id(target) in filled:  # the second name of a tied weight
            continue
        shape = stored.shape if isinstance(stored, Tensor) else torch.Size(stored.get_shape())
        if shape != target.shape:
            raise InputError(f"{source.key}.path: {name} is {list(shape)} in the file, {list(target.shape)} by config.")
        rows = own_rows(target) if target.ndim else ...
        local(target).copy_(stored[rows])
        filled.add(id(target))
        tick()

    for name, parameter in model.named_parameters():
        if id(parameter) in filled:
            continue
        if ".lora_" in name and not adapter:
            fresh = lora.initial_value(name, parameter.shape)
        elif source.values and model.get_submodule(name.rpartition(".")[0]) is value_layer(model):
            fresh = _fresh_value_head(parameter.shape)
        else:
            raise InputError(f"{source.key}.path: the checkpoint has no weight for {name}.")
        local(parameter).copy_(fresh[own_rows(parameter)])


def _fresh_value_head(shape: torch.Size) -> Tensor:
    if len(shape) == 1:  # the bias
        return torch.zeros(shape)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02


def whole_weights(model: Any, dtype: torch.dtype, rank: Rank) -> Weights:
    """Every stored tensor once, with LoRA merged, gathered when it is asked for. All ranks consume this together."""

    def gathered() -> Weights:
        for name, parameter in model.named_parameters():
            rank.tick()
            is_merged = ".lora_" in name or ".base_layer." in name  # it is rounded once, after the merge
            yield name, gather(parameter, parameter.dtype if is_merged else dtype, rank.device)

    return itertools.chain(lora.merged(model, gathered(), dtype), stored_buffers(model).items())


def with_memory(skeleton: Any, device: torch.device) -> Any:
    """An engine's whole copy of a model, to be filled."""
    for parameter in skeleton.parameters():  # in place, so that tied weights stay one
        empty = torch.nn.Parameter(torch.empty_like(parameter, device=device), requires_grad=False)
        torch.utils.swap_tensors(parameter, empty)
    return skeleton.to(device)


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """All that an engine must be given."""
    return dict(model.named_parameters()) | stored_buffers(model)


def fill(targets: dict[str, Tensor], weights: Weights) -> None:
    missing = dict(targets)
    for name, tensor in weights:
        missing.pop(name).copy_(tensor)
    if missing:
        raise RuntimeError(f"The engine got no weights for {len(missing)} parameters, such as {min(missing)}.")


def published_weights(model: Any, weights: Weights) -> Weights:
    """`weights` as the family's checkpoints hold them, and as other programs read them."""
    family = family_of(model.config)
    return family.published_tensors(model, weights if family.saved_as_in_memory else checkpoint_names(model, weights))


def stored_buffers(model: Any) -> dict[str, Tensor]:
    """What a checkpoint holds besides parameters, such as a router's bias. It is never trained or sharded."""
    stored = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def read_weights(model: Any, source: ModelSource) -> Iterator[tuple[str, Any]]:
    """The source's stored tensors under the model's names, with quantized ones widened. Slicing one reads it."""
    return in_memory_names(model, widened(open_weights(source.weight_files()), source.quantization()))


def open_weights(files: list[Path]) -> dict[str, Any]:
    """Each stored tensor as something that reads only the rows it is sliced by."""
    stored: dict[str, Any] = {}
    for path in files:
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                stored |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                stored |= torch.load(path, "cpu", weights_only=True, mmap=True)
        except (SafetensorError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return stored


def in_memory_names(model: Any, stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return converted(model, stored, [lora.base_name(name) for name in model.state_dict()])
