"""8 bits in the real vLLM. Our INT8 method has the GPU kernel's own weight layout; only its product is replaced."""

import pytest
import torch

from support.engines import generate, log_prob_gaps, make_requests
from support.models import tiny
from support.quantized import assert_each_sync_equals_a_fresh_load
from support.workers import inside, start_actor, start_rollout
from verl_like.config.rollout import RolloutConfig
from verl_like.models.source import ModelSource
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Sampling
from verl_like.rollout.vllm.arguments import llm_arguments
from verl_like.rollout.vllm.process import prepare_process


def use_the_gpu_layout(rank):
    prepare_process(on_gpu=False)
    from vllm.model_executor.kernels.linear import CutlassInt8ScaledMMLinearKernel, Int8ScaledMMLinearLayerConfig

    from verl_like.rollout.vllm import int8

    class OnCpu(CutlassInt8ScaledMMLinearKernel):
        is_supported = classmethod(lambda *_: (True, None))

        def apply_weights(self, layer, x, bias=None):
            weight, scales, *unused = self._get_layer_params(layer)
            assert (weight.dtype, weight.stride(0), unused) == (torch.int8, 1, [None] * 3)
            values, own_scales = int8.quantized(x)
            return (values.float() @ weight.float()) * own_scales * scales.T + (0 if bias is None else bias)

    names = ["weight", "weight_scale", "input_scale", "input_zero_point", "azp_adj"]
    int8.init_int8_linear_kernel = lambda module_name, **kind: OnCpu(Int8ScaledMMLinearLayerConfig(**kind), names)


@pytest.mark.parametrize(("quantization", "method"), [("fp8", "Fp8Config"), ("int8", "Int8Config")])
def test_vllm_takes_each_method_together_with_the_models_and_the_users_overrides(pool, quantization, method):
    """A CPU cannot run FP8, so this goes only as far as vLLM's config."""
    model = ModelSource(str(tiny()), overrides={"rms_norm_eps": 0.125})
    plan = EnginePlan("vllm", "bfloat16", quantization=quantization, max_length=64, cache_bytes=2**25)

    def configured(rank):
        prepare_process(on_gpu=False)
        from vllm import EngineArgs

        settings = RolloutConfig(engine_kwargs={"vllm": {"hf_overrides": {"initializer_range": 0.5}}})
        config = EngineArgs(**llm_arguments(rank, model, plan, settings)).create_engine_config()
        expects_8_bit_files = getattr(config.quant_config, "is_checkpoint_fp8_serialized", False)
        built = config.model_config.hf_config
        return type(config.quant_config).__name__, expects_8_bit_files, built.rms_norm_eps, built.initializer_range

    assert inside(pool(2, vllm=1), configured) == [(method, False, 0.125, 0.5)] * 2


@pytest.mark.slow
def test_every_sync_quantizes_afresh_into_the_same_buffers(pool):
    ranks, requests = pool(2, vllm=2), make_requests(sampling=Sampling())
    inside(ranks, use_the_gpu_layout)
    actor = start_actor(ranks, tiny())
    rollout = start_rollout(ranks, name="vllm", quantization="int8", tensor_parallel=2)
    assert_each_sync_equals_a_fresh_load(ranks, actor, rollout, tiny())
    for seed in (0, 1):
        actor.become(tiny(seed=seed))
        assert 1e-4 < log_prob_gaps(tiny(seed=seed), requests, generate(rollout, requests)).mean() < 0.03
    next_engine = start_rollout(ranks, name="vllm", tensor_parallel=2)
    assert log_prob_gaps(tiny(seed=1), requests, generate(next_engine, requests)).max() < 1e-4
