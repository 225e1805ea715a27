"""Mistral Small 3 and Ministral 3, whose decoders come in the same wrapper."""

from typing import Any

from verl_like.models.families.record import Family


def _bare_decoder(config: Any) -> Any:
    """vLLM 0.24 cannot import its own wrapper beside a recent transformers."""
    text = config.get_text_config()
    if text.model_type not in ("mistral", "ministral3"):
        return config
    text.architectures = ["MistralForCausalLM"]
    text.tie_word_embeddings = config.tie_word_embeddings
    rope = text.rope_parameters
    if rope.get("llama_4_scaling_beta"):  # vLLM knows these two only by the names of Mistral's own format
        positions = rope["original_max_position_embeddings"]
        text.llama_4_scaling = {"beta": rope["llama_4_scaling_beta"], "original_max_position_embeddings": positions}
    if rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim"):
        rope["apply_yarn_scaling"] = False
    return text


MISTRAL3 = Family(("mistral3", "ministral3"), vllm_config=_bare_decoder)
