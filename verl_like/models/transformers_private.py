"""The only file that touches transformers' private names. tests/test_private_names.py fails when one is gone.

In memory, transformers renames some weights and fuses experts; files and vLLM know them by their checkpoint names.
"""

import copy
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


def restore_config_classes() -> None:
    """vLLM registers classes of its own for some of transformers' model types, from which no model can be built."""
    for model_type, registered in list(CONFIG_MAPPING._extra_content.items()):
        if model_type in CONFIG_MAPPING._mapping and registered.__module__.startswith("vllm."):
            del CONFIG_MAPPING._extra_content[model_type]


def checkpoint_names(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Rename and unfuse `weights`, one block at a time."""
    if getattr(model, "_weight_conversions", None) is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [_as_published(step) for step in conversions if not isinstance(step, PrefixChange)]
    if not model._weight_conversions:
        yield from weights
        return
    for _, block in itertools.groupby(weights, key=lambda named: _block_of(named[0])):
        yield from revert_weight_conversion(model, dict(block)).items()


def _as_published(step: Any) -> Any:
    """transformers leaves out a transposition of what has the model's shape, so also each one on the way back."""
    step = copy.deepcopy(step)
    for operation in getattr(step, "operations", ()):
        if isinstance(operation, Transpose):
            operation.check_dims = False
    return step


def _block_of(name: str) -> str:
    """The name up to its first number, such as `model.layers.3`."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


class _Part(NamedTuple):
    """One of the stored tensors that are fused into one in memory."""

    key: str
    pattern: str  # of the converter that takes it


def converted(model: Any, stored: dict[str, Any], wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The other way: rename and fuse a checkpoint's tensors. Those that give no `wanted` name are left out."""
    conversions = get_model_conversion_mapping(model)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if isinstance(step, WeightConverter)]
    targets = dict.fromkeys(wanted, True)
    parts_by_name: dict[str, list[_Part]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, targets)
        if name in targets and pattern is None:
            yield name, stored[key]
        elif name in targets:
            parts_by_name.setdefault(name, []).append(_Part(key, pattern))
        elif key in targets:  # it is stored under its name in memory
            yield key, stored[key]
    for name, parts in parts_by_name.items():
        converter = next(step for step in converters if parts[0].pattern in step.source_patterns)
        convert = partial(_convert, model, stored, converter, name)
        if _only_stacks_experts(converter):
            yield name, _StackedExperts(parts, convert)
        else:
            yield from convert(parts).items()


def _convert(model: Any, stored: dict[str, Any], converter: Any, name: str, parts: list[_Part]) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)  # it collects the tensors that it is given
    for part in parts:
        converter.add_tensor(name, part.key, part.pattern, stored[part.key][...])
    results = converter.convert(name, model=model, config=model.config)
    return {target: tensor[0] if isinstance(tensor, list) else tensor for target, tensor in results.items()}


def _only_stacks_experts(converter: Any) -> bool:
    """Whether row `i` of the result depends on expert `i`'s stored tensors alone."""
    first, *others = converter.operations
    stacks = type(first) is MergeModulelist and first.dim == 0 and len(converter.target_patterns) == 1
    return stacks and all(type(step) is Concatenate and step.dim > 0 for step in others)


class _StackedExperts:
    """Like a slice of a safetensors file, it reads only the experts that it is sliced by."""

    def __init__(self, parts: list[_Part], convert: Callable[[list[_Part]], dict[str, Tensor]]) -> None:
        patterns = dict.fromkeys(part.pattern for part in parts)
        by_pattern = [[part for part in parts if part.pattern == pattern] for pattern in patterns]
        self._experts = list(zip(*by_pattern, strict=False))  # one that lacks a tensor shows in the shape
        self._convert = convert

    def get_shape(self) -> list[int]:
        return [len(self._experts), *self[:1].shape[1:]]

    def __getitem__(self, rows: Any) -> Tensor:
        experts = self._experts if rows is ... else self._experts[rows]
        if not experts:
            return self[:1][:0]
        (stacked,) = self._convert([part for expert in experts for part in expert]).values()
        return stacked


def choose_experts_function(experts: Any, name: str) -> None:
    """`set_experts_implementation` would also change a wrapper's other parts."""
    experts.config._experts_implementation = name


def gated_activation(experts: Any, gates_and_values: Tensor) -> Tensor:
    return experts._apply_gate(gates_and_values)


def attention_of(model: Any) -> str:
    """The name of the decoder's attention function."""
    return model.config.get_text_config()._attn_implementation
