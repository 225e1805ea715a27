"""Tiny models of real families, with a byte-level tokenizer."""

import tempfile
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from verl_like.models.source import ModelSource

SPECIAL = ["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<|stop|>"]
BOS, EOS, STOP = 1, 2, 7
MERGES = [("t", "o"), ("d", "a"), ("da", "y"), ("to", "day")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
LOGITS = 320  # the rest are spare ids
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CALL = '<tool_call>{"name": "calc_gsm8k_reward", "arguments": {"answer": "3"}}</tool_call>'
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": LOGITS,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "pad_token_id": None,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": False, "num_key_value_heads": 1},
    "gemma2": {
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 16,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
_folder = tempfile.TemporaryDirectory(prefix="tiny_models_")


def write_tokenizer(folder, template=TEMPLATE, special_tokens=(), added=()):
    tokens = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<pad>"}
    extra = [*SPECIAL[3:], *special_tokens]
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **special)
    wrapped.add_tokens(list(added))
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    return wrapped


def new_folder(name):
    return Path(tempfile.mkdtemp(dir=_folder.name, prefix=name))


@torch.no_grad()
def vary_constants(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start constant, which would hide a mix-up
            parameter += 0.1 * torch.randn_like(parameter)


@torch.no_grad()
def favour(model, logits):
    """Raise the logits of some tokens, by about so much, in every context."""
    model.get_input_embeddings().weight[:, 0] = 3
    model.get_decoder().norm.weight[0] = 1
    model.lm_head.weight[:, 0] = 0
    for token, logit in logits.items():
        model.lm_head.weight[token, 0] = logit / 8


@cache
def tiny_saying(text, logit, stop_logit=None, family="llama"):
    """A model that has one token for `text`. That token is raised by about `logit`, and by default so is EOS."""
    folder = new_folder("saying")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    token = write_tokenizer(folder, added=[text]).convert_tokens_to_ids(text)
    favour(model, {token: logit, EOS: stop_logit or logit})
    model.save_pretrained(folder)
    return folder


def tiny_caller(family="llama"):
    """A model that often calls the GSM8K tool, and then stops."""
    return tiny_saying(CALL, 6, 5.5, family)


@cache
def tiny(family="qwen2", seed=0, **changes):
    """The model's folder. Its generation defaults would spoil sampling if they were inherited."""
    folder = new_folder(family)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    vary_constants(model)
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5}
    model.generation_config = transformers.GenerationConfig(eos_token_id=[EOS, STOP], **defaults)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def source(family="qwen2", **changes):
    return ModelSource(str(tiny(family, **changes)))


@cache
def tiny_judge():
    """A reward model."""
    folder = new_folder("judge")
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(tiny("llama"), num_labels=1).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def tiny_coder():
    return tiny_saying("```python\nprint(1)\n```", 5.5)
