"""The arguments of `vllm.LLM`, from the plan and the settings."""

from typing import Any

import torch

from verl_like.config.rollout import RolloutConfig
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision
from verl_like.models.wrappers import is_wrapper
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.buckets import batch_sizes
from verl_like.rollout.vllm.overrides import config_overrides, family_arguments

# The major versions on which vLLM's first choice is its own, prebuilt FlashAttention.
FLASH_ATTENTION_CAPABILITIES = (8, 9, 12)
MOST_IMAGES_IN_AN_EPISODE = 999  # vLLM's own default; tools may reply with images


def llm_arguments(rank: Rank, source: ModelSource, plan: EnginePlan, config: RolloutConfig) -> dict[str, Any]:
    from verl_like.rollout.vllm import bursts

    on_gpu = rank.device.type == "cuda"
    users_arguments = _users_arguments(config)
    arguments = _common_arguments(source, plan, config, on_gpu) | family_arguments(source)
    arguments["hf_overrides"] = config_overrides(source, plan.max_length, users_arguments.pop("hf_overrides", None))
    if on_gpu:
        arguments |= kernel_arguments(torch.cuda.get_device_capability(rank.device)[0])
    if bursts.SUPPORTED:
        arguments["async_scheduling"] = False  # a burst runs ahead of the device by itself
    if has_vision(source.config()):
        most_images = MOST_IMAGES_IN_AN_EPISODE if config.runs_agents else max(plan.most_images, 1)
        arguments |= {
            "skip_tokenizer_init": False,
            "limit_mm_per_prompt": {"image": most_images, "video": 0},
            "skip_mm_profiling": True,  # the planner has sized the cache
            "mm_processor_cache_gb": 0.25,  # enough for a group; the default lets host memory grow by 4 GiB
        }
    elif is_wrapper(source.config()):
        arguments["language_model_only"] = True
    if config.enable_rollout_routing_replay:
        arguments["enable_return_routed_experts"] = True
    if config.keep_sampling_mask:
        arguments["max_logprobs"] = -1
    if plan.quantization == "int8":
        from verl_like.rollout.vllm.int8 import NAME

        arguments["quantization"] = NAME
    elif plan.quantization:
        arguments["quantization"] = plan.quantization
    if plan.graphs:
        sizes = list(config.cudagraph_capture_sizes or batch_sizes(plan.max_requests))
        # Mode 0 takes vLLM's own kernels: compiling would add half a minute to every start.
        arguments["compilation_config"] = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        }
    if "attention_config" in users_arguments:  # vLLM refuses both at once
        arguments.pop("attention_backend", None)
    if "kernel_config" in users_arguments:
        arguments.pop("moe_backend", None)
        arguments.pop("enable_flashinfer_autotune", None)
    return arguments | users_arguments


def kernel_arguments(compute_capability: int) -> dict[str, Any]:
    """Where vLLM would pick FlashInfer, which builds its kernels with nvcc at run time, take Triton's."""
    arguments = {"moe_backend": "triton", "enable_flashinfer_autotune": False}
    if compute_capability not in FLASH_ATTENTION_CAPABILITIES:
        arguments["attention_backend"] = "TRITON_ATTN"
    return arguments


def _users_arguments(config: RolloutConfig) -> dict[str, Any]:
    from vllm import EngineArgs

    arguments = {name: value for name, value in config.engine_kwargs.vllm.items() if value is not None}
    unknown = sorted(arguments.keys() - EngineArgs.__dataclass_fields__.keys())
    if unknown:
        raise InputError(f"actor_rollout_ref.rollout.engine_kwargs.vllm.{unknown[0]} is no argument of this vLLM.")
    return arguments


def _common_arguments(source: ModelSource, plan: EnginePlan, config: RolloutConfig, on_gpu: bool) -> dict[str, Any]:
    chunked = config.enable_chunked_prefill and on_gpu  # on a CPU, a seeded request crashes when its prompt is split
    least_batched_tokens = plan.max_requests if chunked else max(plan.max_requests, plan.max_length)
    return {
        "model": str(source.folder()),
        "trust_remote_code": source.trust_remote_code,
        "config_format": "hf",  # not Mistral's own, whose weights have other names
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "dtype": plan.dtype,
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "logprobs_mode": "processed_logprobs",
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": plan.tensor_parallel,
        "disable_custom_all_reduce": True,  # it needs to see the other ranks' GPUs
        "seed": config.seed,
        "max_model_len": plan.max_length,
        "max_num_seqs": plan.max_requests,
        "max_num_batched_tokens": max(plan.prefill_tokens, least_batched_tokens),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": config.enable_prefix_caching,
        "kv_cache_memory_bytes": plan.cache_bytes,
        "gpu_memory_utilization": 0.01,  # with the cache's size given, only a check of free memory reads it
        "enable_sleep_mode": plan.sleep and on_gpu,
        "enforce_eager": not plan.graphs,
        "disable_log_stats": True,
    }
