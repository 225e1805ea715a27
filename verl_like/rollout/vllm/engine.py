"""vLLM in this process."""

import gc
import os
import zlib
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.config.roles import RolloutConfig
from verl_like.errors import InputError
from verl_like.images import EncodedImage
from verl_like.models.source import ModelSource
from verl_like.models.transformers_private import checkpoint_names
from verl_like.models.vision import has_vision
from verl_like.models.weights import Weights, stored_buffers
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.buckets import batch_sizes
from verl_like.rollout.engine import Completion, Request, Sampling

SETTINGS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # lengths were checked against the model before
}
GPU_SETTINGS = {
    "VLLM_USE_V2_MODEL_RUNNER": "1",  # it keeps its state on the device, and seeds each request at no cost
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # needs nvcc
    "VLLM_USE_DEEP_GEMM": "0",  # needs nvcc
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # reported to hang on a B200; NCCL takes its place
}
CPU_SETTINGS = {
    "TORCHDYNAMO_DISABLE": "1",  # vLLM would compile its sampler for half a minute
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# The major versions on which vLLM's first choice is its own, prebuilt FlashAttention.
FLASH_ATTENTION_CAPABILITIES = (8, 9, 12)


class VllmEngine:
    def __init__(
        self,
        rank: Rank,
        source: ModelSource,
        plan: EnginePlan,
        config: RolloutConfig,
        vocabulary: int,
        stop_ids: Sequence[int],
    ) -> None:
        self._on_gpu = rank.device.type == "cuda"
        self._memory_peaks = rank.memory_peaks
        _prepare_process(self._on_gpu)
        from vllm import LLM
        from vllm.config import VllmConfig, set_current_vllm_config

        from verl_like.rollout.vllm.bursts import decode_in_bursts

        self._plan, self._stop_ids, self._skeleton = plan, list(stop_ids), source.skeleton()
        # On a CPU without AVX-512, vLLM's experts look for a current configuration in every forward pass.
        self._configured: Any = nullcontext if self._on_gpu else partial(set_current_vllm_config, VllmConfig())
        with self._configured():
            self._llm = LLM(**_arguments(rank, source, plan, config))
        self._engine = self._llm.llm_engine
        decode_in_bursts(self._engine.engine_core.engine_core)
        self._model = self._llm.apply_model(lambda model: model)[0]
        # Experts and 8-bit weights are laid out anew after loading, which only vLLM's slower reloading does again.
        has_experts = any(parameter.ndim == 3 for parameter in self._skeleton.get_decoder().parameters())
        self._loads_in_place = not has_experts and not plan.quantization
        for name, module in self._model.named_modules():
            if name.endswith("logits_processor"):
                module.register_forward_hook(partial(_mask_spare_ids, vocabulary))
        if plan.quantization:
            _reset_cache_scales(self._model)
        self._running: dict[str, Request] = {}
        self._asleep: set[str] = set()
        self._loaded = False
        if plan.sleep:
            self.sleep()
        gc.freeze()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, requests: Sequence[Request]) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        if self._asleep or not self._loaded:
            raise RuntimeError("The engine has no weights or is asleep.")
        opened = lru_cache(1)(_opened)  # the requests of a group are adjacent
        for request in requests:
            sampling: Sampling = request.sampling
            parameters = SamplingParams(
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                seed=request.seed ^ zlib.crc32(request.seed.to_bytes(8)[:4]),  # the CPU's generator reads only 32 bits
                max_tokens=min(request.max_tokens, self._plan.max_length - len(request.prompt_ids)),
                ignore_eos=True,  # only our own stop ids count
                stop_token_ids=[] if sampling.ignore_eos else self._stop_ids,
                logprobs=0 if request.log_probs else None,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                skip_clone=True,
            )
            prompt = {"type": "token", "prompt_token_ids": request.prompt_ids.tolist()}
            if images := request.images:  # vLLM grows each placeholder itself
                ids = images.collapsed_ids + request.prompt_ids[images.length :].tolist()
                given = {"prompt_token_ids": ids, "multi_modal_data": {"image": opened(images.pictures)}}
                (prompt,) = self._llm.renderer.render_cmpl([given])
                if prompt["prompt_token_ids"] != request.prompt_ids.tolist():
                    raise RuntimeError("vLLM and transformers turn an image into different tokens.")
            self._engine.add_request(str(request.id), prompt, parameters)
            self._running[str(request.id)] = request

    def abort(self, ids: Collection[int]) -> None:
        self._engine.abort_request([name for name in map(str, ids) if self._running.pop(name, None)])
        gc.enable()

    def step(self) -> list[Completion]:
        gc.disable()  # each step makes objects per request, and collections would take a large part of the time
        try:
            with self._configured():
                return [self._completion(output) for output in self._engine.step() if output.finished]
        finally:
            if not self._running:
                gc.enable()

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        self._wake("weights")
        if self._loads_in_place:
            loaded = self._model.load_weights(checkpoint_names(self._skeleton, weights))
        else:
            dtype, buffers = getattr(torch, self._plan.dtype), stored_buffers(self._skeleton)
            cast = ((name, tensor if name in buffers else tensor.to(dtype)) for name, tensor in weights)
            with set_current_vllm_config(self._engine.vllm_config):
                initialize_layerwise_reload(self._model)
                loaded = self._model.load_weights(checkpoint_names(self._skeleton, cast))
                finalize_layerwise_reload(self._model, self._engine.model_config)
        expected = {name for name, _ in self._model.named_parameters() if not name.endswith("_scale")}
        if missing := sorted(expected - set(loaded)):
            raise RuntimeError(f"vLLM got no weights for {len(missing)} parameters, such as {missing[0]}.")
        if self._plan.quantization:
            _check_quantized(self._model, self._plan.quantization)
        if has_vision(self._skeleton.config):
            self._engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache, which older weights made.")
        self._loaded = True

    def sleep(self) -> None:
        if self._on_gpu and not self._asleep:
            self._llm.sleep(level=2)
        self._asleep, self._loaded = {"weights", "kv_cache"}, False
        self._note_memory()

    def wake(self) -> None:
        self._wake("kv_cache")

    def _wake(self, part: str) -> None:
        if part not in self._asleep:
            return
        if self._on_gpu:
            self._llm.wake_up([part])
        self._asleep.remove(part)
        self._note_memory()

    def _note_memory(self) -> None:
        from verl_like.rollout.vllm.private import pooled_bytes

        if self._on_gpu:
            self._memory_peaks.note_handed_back(pooled_bytes(self._asleep))

    def _completion(self, output: Any) -> Completion:
        request, found = self._running.pop(output.request_id), output.outputs[0]
        log_probs = None
        if request.log_probs:  # the sampled token comes first at each position
            log_probs = np.array(found.logprobs.logprobs, np.float32)[found.logprobs.start_indices]
        if found.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with {found.finish_reason!r}.")
        return Completion(request.id, np.array(found.token_ids, np.int32), log_probs, found.finish_reason)


def _opened(pictures: tuple[EncodedImage, ...]) -> list[Any]:
    return [picture.open() for picture in pictures]


def _reset_cache_scales(model: Any) -> None:
    """Under FP8, the random start also fills the scales of an 8-bit KV cache, and no sync replaces them."""
    from vllm.model_executor.layers.attention.attention import Attention, set_default_quant_scales

    for module in model.modules():
        if isinstance(module, Attention):
            set_default_quant_scales(module)


def _check_quantized(model: Any, quantization: str) -> None:
    """Where a method does not cover a layer, vLLM leaves it in 16 bits without a word."""
    from vllm.model_executor.layers.linear import QKVParallelLinear

    for name, module in model.named_modules():
        weight = module.weight if isinstance(module, QKVParallelLinear) else None
        if weight is not None and weight.is_floating_point() and weight.element_size() > 1:
            raise RuntimeError(f"vLLM holds {name} in {weight.dtype}, not in {quantization}.")


def _prepare_process(on_gpu: bool) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    for name, value in (GPU_SETTINGS if on_gpu else CPU_SETTINGS).items():
        os.environ.setdefault(name, value)
    from verl_like.rollout.vllm import private

    private.prepare_for_an_engine()
    if not on_gpu:
        private.prepare_for_a_cpu()


def kernel_arguments(compute_capability: int) -> dict[str, Any]:
    """Where vLLM would pick FlashInfer, which builds its kernels with nvcc at run time, take Triton's."""
    arguments = {"moe_backend": "triton", "enable_flashinfer_autotune": False}
    if compute_capability not in FLASH_ATTENTION_CAPABILITIES:
        arguments["attention_backend"] = "TRITON_ATTN"
    return arguments


def _arguments(rank: Rank, source: ModelSource, plan: EnginePlan, config: RolloutConfig) -> dict[str, Any]:
    from vllm import EngineArgs

    from verl_like.rollout.vllm import bursts

    on_gpu = rank.device.type == "cuda"
    extra = {name: value for name, value in config.engine_kwargs.vllm.items() if value is not None}
    if unknown := sorted(extra.keys() - EngineArgs.__dataclass_fields__.keys()):
        raise InputError(f"actor_rollout_ref.rollout.engine_kwargs.vllm.{unknown[0]} is no argument of this vLLM.")
    chunked = config.enable_chunked_prefill and on_gpu  # on a CPU, a seeded request crashes when its prompt is split
    least = max(plan.max_requests, 0 if chunked else plan.max_length)
    arguments = {
        "model": str(source.folder()),
        "trust_remote_code": source.trust_remote_code,
        "hf_overrides": source.overrides,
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
        "max_num_batched_tokens": max(plan.prefill_tokens, least),
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": config.enable_prefix_caching,
        "kv_cache_memory_bytes": plan.cache_bytes,
        "gpu_memory_utilization": 0.01,  # with the cache's size given, only a check of free memory reads it
        "enable_sleep_mode": plan.sleep and on_gpu,
        "enforce_eager": not plan.graphs,
        "disable_log_stats": True,
    }
    if on_gpu:
        arguments |= kernel_arguments(torch.cuda.get_device_capability(rank.device)[0])
    if bursts.SUPPORTED:
        arguments["async_scheduling"] = False  # a burst runs ahead of the device by itself
    if has_vision(source.config()):
        arguments |= {
            "skip_tokenizer_init": False,
            "limit_mm_per_prompt": {"image": max(plan.most_images, 1), "video": 0},
            "skip_mm_profiling": True,  # the planner has sized the cache
            "mm_processor_cache_gb": 0.25,  # enough for a group; the default lets host memory grow by 4 GiB
        }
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
    if "attention_config" in extra:  # vLLM refuses both at once
        arguments.pop("attention_backend", None)
    if "kernel_config" in extra:
        arguments.pop("moe_backend", None)
        arguments.pop("enable_flashinfer_autotune", None)
    return arguments | extra


def _mask_spare_ids(vocabulary: int, module: Any, inputs: Any, logits: Tensor | None) -> None:
    if logits is not None and logits.shape[-1] > vocabulary:
        logits[..., vocabulary:] = -torch.inf
