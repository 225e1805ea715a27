"""The only file that touches torch's private names. tests/test_private_names.py fails when one of them is gone."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def configure_compiler() -> None:
    """For functions that take a block as an argument, and any number of tokens."""
    from torch._dynamo import config
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    config.skip_fsdp_guards = False  # blocks of one class may differ, in their attention window for one
    config.specialize_float = True
    config.recompile_limit = 64
    shapes.use_duck_shape = False  # sizes that are equal by chance must not be taken as always equal
    # In torch 2.11, this fusion adds rows beyond the last one to a norm's gradient. Gemma 4's norm gives NaN there.
    inductor.triton.mix_order_reduction = False
    # Two graphs may fit one call. A recomputed block must get the same one again, so the oldest always wins.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def mark_rows_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def norms_in_one_launch(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, dtype=torch.float32))


def tensor_unpickler() -> Callable[..., Any]:
    """The function that a pickled tensor names."""
    return torch._utils._rebuild_tensor_v2


def reduce_on_current_stream(root: nn.Module, device: torch.device) -> None:
    """After a forward pass. Each stream has memory of its own, so FSDP's would not reuse what the pass has freed."""
    state = cast(FSDPModule, root)._get_fsdp_state()
    _overwrite(state._comm_ctx, reduce_scatter_stream=torch.get_device_module(device).current_stream())


def reset_fsdp(root: nn.Module) -> None:
    """Drop the gradients and FSDP's bookkeeping of a pass that an exception ended half-way."""
    state = cast(FSDPModule, root)._get_fsdp_state()
    _overwrite(state._state_ctx, iter_forward_root=None, post_backward_final_callback_queued=False)
    _overwrite(state._comm_ctx, all_gather_state=None, reduce_scatter_state=None)
    state._comm_ctx.post_forward_order.clear()
    for member in state._state_ctx.all_states:
        _overwrite(member, _training_state=TrainingState.IDLE)
        if member._fsdp_param_group:
            _reset_parameter_group(member._fsdp_param_group)


def _reset_parameter_group(group: Any) -> None:
    _overwrite(group, _training_state=TrainingState.IDLE, _all_gather_result=None)
    group._post_forward_indices.clear()
    for parameter in group.fsdp_params:
        _overwrite(parameter, unsharded_accumulated_grad=None)
        parameter.sharded_param.grad = None
        if hasattr(parameter, "_unsharded_param"):  # only after its first gather
            parameter._unsharded_param.grad = None


def _overwrite(owner: Any, **values: Any) -> None:
    """A plain assignment would succeed on a name that torch no longer reads."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, layout: tuple[Any, ...], scale: float, window: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Causal `varlen_attn` without autograd: the output, and the log-sum-exp as [heads, tokens]."""
    options = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    output, mass, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, **options
    )
    return output, mass


def flash_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mass: Tensor,
    layout: tuple[Any, ...],
    scale: float,
    window: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, for any output and log-sum-exp."""
    options = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    no_dropout = {"dropout_p": 0.0, "rng_state": query.new_zeros(2, dtype=torch.uint64), "unused": query.new_empty(0)}
    return torch.ops.aten._flash_attention_backward(
        upstream, query, key, value, output, mass, *layout, is_causal=True, **no_dropout, **options
    )
