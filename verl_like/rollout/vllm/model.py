"""vLLM's copy of the model, and how it takes new weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from verl_like.models.families import latent_width
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision
from verl_like.models.weights import Weights, published_weights, stored_buffers
from verl_like.models.wrappers import encoder_names, is_wrapper
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.vllm import gpt_oss


class VllmModel:
    def __init__(self, llm: Any, source: ModelSource, plan: EnginePlan, vocabulary: int) -> None:
        self._llm = llm
        self._plan = plan
        self._skeleton = source.stock_skeleton(source.config())
        self.module = llm.apply_model(lambda model: model)[0]
        for name, module in self.module.named_modules():
            if name.endswith("logits_processor"):
                module.register_forward_hook(partial(_mask_spare_ids, vocabulary))
        if latent_width(self._skeleton.config.get_text_config()):
            rotate_in_torch_on_a_cpu(self.module)
        self._constants = _scalar_constants(self.module)
        if plan.quantization:
            _reset_cache_scales(self.module)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Also drops what the older weights have computed."""
        # Experts and 8-bit weights are laid out anew after loading, which only vLLM's slower reloading does again.
        parameters = self._skeleton.get_decoder().named_parameters()
        has_experts = any(parameter.ndim == 3 and "conv" not in name for name, parameter in parameters)
        if self._skeleton.config.model_type == "gpt_oss":
            loaded = gpt_oss.load_in_place(self.module, self._as_vllm_reads(weights))
        elif has_experts or self._plan.quantization:
            loaded = self._reload_by_layers(weights)
        else:
            loaded = self.module.load_weights(self._as_vllm_reads(weights))
        expected = {name for name, _ in self.module.named_parameters() if not name.endswith("_scale")}
        missing = sorted(expected - set(loaded))
        if missing:
            raise RuntimeError(f"vLLM got no weights for {len(missing)} parameters, such as {missing[0]}.")
        if self._plan.quantization:
            _check_quantized(self.module, self._plan.quantization)
        if has_vision(self._skeleton.config):
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not drop its prefix cache, which older weights made.")

    def _as_vllm_reads(self, weights: Weights) -> Weights:
        """For text alone, vLLM builds no encoders, and for some families not even the wrapper."""
        config = self._skeleton.config
        if not has_vision(config):
            unbuilt = tuple(f"{name}." for name in encoder_names(self._skeleton))
            weights = ((name, tensor) for name, tensor in weights if not name.startswith(unbuilt))
        tensors = published_weights(self._skeleton, weights)
        if is_wrapper(config) and not is_wrapper(self._llm.llm_engine.model_config.hf_config):
            return ((name.removeprefix("language_model."), tensor) for name, tensor in tensors)
        return tensors

    def _reload_by_layers(self, weights: Weights) -> set[str]:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        engine = self._llm.llm_engine
        dtype = getattr(torch, self._plan.dtype)
        buffers = stored_buffers(self._skeleton)
        cast = ((name, tensor if name in buffers else tensor.to(dtype)) for name, tensor in weights)
        with set_current_vllm_config(engine.vllm_config):
            initialize_layerwise_reload(self.module)
            loaded = self.module.load_weights(self._as_vllm_reads(cast))
            finalize_layerwise_reload(self.module, engine.model_config)
        for name, value in self._constants.items():
            self.module.get_buffer(name).copy_(value)
        return loaded


def rotate_in_torch_on_a_cpu(model: Any) -> None:
    """Latent attention rotates a slice of each head, which the CPU's kernel gets wrong."""
    for module in model.modules():
        if hasattr(module, "cos_sin_cache") and module.cos_sin_cache.is_cpu:
            module.forward = module.forward_native


def _scalar_constants(model: Any) -> dict[str, Tensor]:
    """Reloading leaves garbage in those that lie beside a parameter, such as the scale of Gemma 4's router."""
    stored = model.state_dict().keys()
    return {name: buffer.clone() for name, buffer in model.named_buffers() if buffer.ndim == 0 and name not in stored}


def _mask_spare_ids(vocabulary: int, module: Any, inputs: Any, logits: Tensor | None) -> None:
    if logits is not None and logits.shape[-1] > vocabulary:
        logits[..., vocabulary:] = -torch.inf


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
