"""A tiny random model that every node has under one path, so that the nodes need share no folder."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.utils.logging import disable_progress_bar

from verl_like.commands.synthetic import write_tokenizer
from verl_like.config import Config
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.workers.probe import FileCourier

VOCABULARY = 384
HEAD_DIM = 64


@contextlib.contextmanager
def toy_model(pool: ResourcePool, config: Config) -> Iterator[Path]:
    """Its heads divide by the tensor and sequence parallelism of `config`."""
    kv_heads = math.lcm(2, config.rollout.tensor_model_parallel_size, config.actor.ulysses_sequence_parallel_size)
    with tempfile.TemporaryDirectory(prefix="self_check_") as name:
        folder = Path(name)
        _write(folder, kv_heads)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        with pool.borrowed():
            WorkerGroup(pool, "files", FileCourier).call_all(FileCourier.deliver, folder, files)
        yield folder
        with pool.borrowed():
            WorkerGroup(pool, "files", FileCourier).call_all(FileCourier.remove, folder)


def _write(folder: Path, kv_heads: int) -> None:
    heads = 2 * kv_heads
    config = Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=heads * HEAD_DIM,
        intermediate_size=heads * HEAD_DIM,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
    )
    disable_progress_bar()
    torch.manual_seed(0)
    Qwen2ForCausalLM(config).save_pretrained(folder)
    write_tokenizer(folder, [f"w{index}" for index in range(257, VOCABULARY)])
