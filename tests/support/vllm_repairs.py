"""Repairs of two faults in vLLM 0.24, so that it can read every export."""

from contextlib import contextmanager, nullcontext
from unittest import mock


def repaired_for(config):
    repair = {"gpt_oss": _experts_under_their_present_name, "mistral3": _importable_pixtral}
    return repair.get(config.model_type, nullcontext)()


def _experts_under_their_present_name():
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

    from verl_like.rollout.vllm.gpt_oss import narrow_sinks_on_a_cpu, renamed

    load = GptOssForCausalLM.load_weights

    def load_renamed(module, weights):
        loaded = load(module, renamed(module, weights))
        narrow_sinks_on_a_cpu(module)
        return loaded

    return mock.patch.object(GptOssForCausalLM, "load_weights", load_renamed)


@contextmanager
def _importable_pixtral():
    """vLLM imports two names that transformers no longer has. Only images need them."""
    from transformers.models.pixtral import modeling_pixtral
    from vllm import ModelRegistry

    missing = {"PixtralRotaryEmbedding": mock.Mock(), "position_ids_in_meshgrid": mock.Mock()}
    with mock.patch.multiple(modeling_pixtral, create=True, **missing):
        from vllm.model_executor.models.mistral3 import Mistral3ForConditionalGeneration as wrapper

    with mock.patch.dict(ModelRegistry.models):
        ModelRegistry.register_model(wrapper.__name__, wrapper)  # or vLLM imports it again, in another process
        yield
