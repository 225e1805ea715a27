"""Time generation alone on one GPU: the native engine, and vLLM in bfloat16, FP8 and INT8.

    python scripts/benchmark_engines.py 1.5B 7B

The models are random, with Qwen2.5's shapes. Every response has the same length, so each engine does the same work. The
gap is the mean absolute difference between the engine's log-probs and those of transformers in bfloat16.
"""

import argparse
import gc
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from benchmark import SHAPES, VOCABULARY, random_model

from verl_like.batch import Batch
from verl_like.config.roles import RolloutConfig
from verl_like.models.plain import plain_outputs
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank, open_store
from verl_like.planning.plan import GIB, EnginePlan
from verl_like.rollout.engine import Completion, Engine, Request, Sampling
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.vllm.engine import VllmEngine

# Prompts, responses to each, prompt tokens and response tokens.
WORKLOADS = {"few": (2, 8, 100, 256), "many": (32, 8, 100, 128), "long prompts": (32, 8, 1920, 16)}
SIZES = {"max_length": 2048, "prefill_tokens": 16384, "cache_tokens": 110_000, "cache_bytes": 6 * GIB}
PLANS = [
    EnginePlan(name, "bfloat16", graphs=True, quantization=quantization, **SIZES)
    for name, quantization in (("vllm", None), ("vllm", "fp8"), ("vllm", "int8"), ("native", None))
]
SEEDS = itertools.count()


def timed(work: Callable[..., object], *arguments: Any) -> float:
    before = time.monotonic()
    work(*arguments)
    torch.cuda.synchronize()
    return time.monotonic() - before


def generate(engine: Engine, sizes: tuple[int, ...], log_probs: bool) -> list[tuple[Request, Completion]]:
    """New prompts at each call, so that none is in the cache."""
    count, responses, length, tokens = sizes
    prompts = np.random.default_rng(next(SEEDS)).integers(VOCABULARY, size=(count, length), dtype=np.int32)
    sampling = Sampling(ignore_eos=True)
    requests = [Request(i, prompts[i // responses], tokens, sampling, i, log_probs) for i in range(count * responses)]
    engine.add(requests)
    ended = []
    while engine.busy:
        ended += engine.step()
    return [(requests[completion.id], completion) for completion in ended]


@torch.no_grad()
def log_prob_gap(engine: Engine, model: Any) -> float:
    requests, ended = zip(*generate(engine, (8, 1, 100, 64), True), strict=True)
    batch = Batch.from_lists([r.prompt_ids for r in requests], range(len(ended)), [c.token_ids for c in ended])
    expected = plain_outputs(model, batch, VOCABULARY)["log_probs"].numpy()
    return float(np.abs(np.concatenate([c.log_probs for c in ended]) - expected).mean())


def start(rank: Rank, model: Any, plan: EnginePlan) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        if plan.name == "native":
            return NativeEngine(rank.device, ModelSource(folder), plan, VOCABULARY, [0])
        return VllmEngine(rank, ModelSource(folder), plan, RolloutConfig(), VOCABULARY, [0])


def measure(engine: Engine, model: Any, plan: EnginePlan) -> dict[str, float]:
    """Each time is the shorter of two, because kernels are compiled on their first use."""
    found = {"sync": min(timed(engine.load_weights, model.named_parameters()) for _ in range(2))}
    for name, sizes in WORKLOADS.items():
        found[name] = min(timed(generate, engine, sizes, True) for _ in range(2))
        if plan.name == "vllm" and not plan.quantization:  # only 8 bits need them, for importance sampling
            found[f"{name}, no log-probs"] = min(timed(generate, engine, sizes, False) for _ in range(2))
    return found | {"gap": log_prob_gap(engine, model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    shapes = parser.parse_args().shapes
    store, port = open_store("127.0.0.1", 1)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    rank = Rank(0, 1, "cuda", store)
    first = None  # it stays: vLLM's one pool for CUDA graphs cannot be used again once it is empty
    for shape in shapes:
        model = random_model(shape)
        for plan in PLANS:
            engine = start(rank, model, plan)
            first, found = first or engine, measure(engine, model, plan)
            figures = (f"| {name} {value:.3g}" for name, value in found.items())
            print(shape, plan.name, plan.quantization or plan.dtype, *figures, flush=True)
            del engine
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
