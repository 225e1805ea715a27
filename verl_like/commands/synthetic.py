"""A made-up tokenizer and prompts, for the self-check and the benchmarks. They need no download."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END = "<|endoftext|>"


def write_tokenizer(folder: Path, words: Sequence[str]) -> Any:
    """Id 0 ends a response; then come the bytes, and `words`. Text is cut into single bytes."""
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_prompts(path: Path, pairs: Iterable[tuple[str, str]]) -> None:
    with path.open("w") as file:
        for text, answer in pairs:
            row = {"prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": answer}}
            print(json.dumps(row | {"data_source": "synthetic"}), file=file)
