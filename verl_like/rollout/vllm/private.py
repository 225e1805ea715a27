"""The only file that touches vLLM's private names, or replaces its functions.

tests/test_private_names.py fails when one of them is gone.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any

from vllm import _custom_ops
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import weight_utils
from vllm.v1.worker import gpu_worker

# vLLM sets this attribute on a layer that it has quantized, and each reload removes it.
PROCESSED_MARK = "_already_called_process_weights_after_loading"
_DELTA_STEP = _custom_ops.fused_sigmoid_gating_delta_rule_update_cpu
_QUANT_CONFIG = weight_utils.get_quant_config


def prepare_for_an_engine() -> None:
    # A process's engines would share their rotary tables, and our random start would fill one that was reloaded.
    _ROPE_DICT.clear()
    # Kernels compile when first used. The warm-up would also compile those for penalties, grammars and the like.
    _overwrite(gpu_worker, "warmup_kernels", lambda *_: None)
    # Tensor-parallel ranks get their requests from us. vLLM's queue for that would leave a file in /dev/shm.
    _overwrite(MessageQueue, "create_from_process_group", lambda *_: None)
    # To quantize, vLLM looks for settings in `hf_overrides`, and refuses a function there. Ours has no such settings.
    _overwrite(weight_utils, "get_quant_config", _quant_config_beside_a_function)


def _quant_config_beside_a_function(model_config: Any, load_config: Any) -> Any:
    if callable(model_config.hf_overrides):
        model_config = copy.copy(model_config)
        model_config.hf_overrides = {}
    return _QUANT_CONFIG(model_config, load_config)


def prepare_for_a_cpu() -> None:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    # oneDNN keeps packed copies of weights, which a sync would leave stale.
    _overwrite(_custom_ops, "_supports_onednn", False)
    # Use gloo. With AVX-512, ranks would meet in shared memory that has the same name in every run, and outlives it.
    _overwrite(CpuCommunicator, "_all_group_ranks_share_shm_group_name", lambda _: False)
    # Where sequences have at most 64 tokens, the delta rule gets its rows as a column of a table, which it refuses.
    _overwrite(_custom_ops, "fused_sigmoid_gating_delta_rule_update_cpu", _delta_step_on_a_cpu)


def _delta_step_on_a_cpu(*, initial_state_indices: Any, **others: Any) -> Any:
    return _DELTA_STEP(initial_state_indices=initial_state_indices.contiguous(), **others)


def capture_routes_on_a_cpu(layer: Any) -> None:
    """The CPU's experts do not ask their layer's router. While they run, their own choice goes to its capture."""
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    select = cpu_fused_moe.select_experts

    def select_and_capture(*arguments: Any, **keywords: Any) -> Any:
        weights, experts = select(*arguments, **keywords)
        layer.router.capture_fn(experts)
        return weights, experts

    def capturing_forward(*arguments: Any, **keywords: Any) -> Any:
        _overwrite(cpu_fused_moe, "select_experts", select_and_capture)
        try:
            return forward(*arguments, **keywords)
        finally:
            _overwrite(cpu_fused_moe, "select_experts", select)

    forward = _overwrite(layer.routed_experts, "forward_monolithic", capturing_forward)


def pooled_bytes(tags: Collection[str]) -> int:
    """In the pools that sleep releases. A handle's second entry is its size."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocations = CuMemAllocator.get_instance().pointer_to_data.values()
    return sum(allocation.handle[1] for allocation in allocations if allocation.tag in tags)


def replace_token_intake(scheduler: Any, intake: Callable[..., Any]) -> Callable[..., Any]:
    """The scheduler's function that appends sampled tokens to a request. Returns the one that it had."""
    return _overwrite(scheduler, "_update_request_with_output", intake)


def _overwrite(owner: Any, name: str, value: Any) -> Any:
    """Returns the old value. A plain assignment would succeed on a name that vLLM no longer reads."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    return old
