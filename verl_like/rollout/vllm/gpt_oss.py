"""Unquantized gpt-oss, which vLLM 0.24 can neither load nor reload by itself.

Its loader looks for the experts under an outdated name. It also writes straight into the parameters, and reloading by
layers loses such writes.
"""

from typing import Any

from verl_like.models.weights import Weights

OLD_NAME = ".mlp.experts."
NEW_NAME = ".mlp.experts.routed_experts."


def load_in_place(module: Any, tensors: Weights) -> set[str]:
    """`tensors` have the checkpoint's names. Returns the names of vLLM's parameters that were filled."""
    loaded = module.load_weights(renamed(module, tensors))
    for part in module.modules():
        if "w13_weight" in dict(part.named_parameters(recurse=False)):  # a CPU's kernel lays the experts out anew
            part.quant_method.process_weights_after_loading(part)
    narrow_sinks_on_a_cpu(module)
    return loaded


def narrow_sinks_on_a_cpu(module: Any) -> None:
    """A CPU's attention kernel takes them only in bfloat16."""
    for part in module.modules():
        if hasattr(part, "sinks") and part.sinks.is_cpu:
            part.sinks.data = part.sinks.data.bfloat16()


def renamed(module: Any, tensors: Weights) -> Weights:
    has_new_name = any(NEW_NAME in name for name, _ in module.named_parameters())
    for name, tensor in tensors:
        if name.endswith("down_proj_bias"):  # the loader zeroes it on all tensor-parallel ranks but the first
            tensor = tensor.clone()
        yield name.replace(OLD_NAME, NEW_NAME) if has_new_name else name, tensor
