"""Time generation alone on one GPU: the native engine, and vLLM in bfloat16, FP8 and INT8.

    python scripts/benchmark_engines.py 1.5B 7B
    python scripts/benchmark_engines.py hybrid experts --engines native vllm

The models are random, of published shapes. Every response has the same length, so each engine does the same work. The
gap is the mean absolute difference between the engine's log-probs and those of transformers in bfloat16.
"""

import argparse
import gc
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from shapes import SHAPES, random_model, vocabulary_of, write_tokenizer_of

from verl_like.batch import Batch
from verl_like.config.roles import RolloutConfig
from verl_like.models.plain import plain_outputs
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank, open_store
from verl_like.planning.plan import GIB, EnginePlan
from verl_like.rollout.engine import Completion, Engine, Request, Sampling
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.vllm.engine import VllmEngine


class Workload(NamedTuple):
    prompts: int
    responses: int  # to each prompt
    prompt_tokens: int
    response_tokens: int


WORKLOADS = {
    "few": Workload(2, 8, 100, 256),
    "many": Workload(32, 8, 100, 128),
    "long prompts": Workload(32, 8, 1920, 16),
}
SIZES = {"max_length": 2048, "prefill_tokens": 16384, "cache_tokens": 110_000, "cache_bytes": 16 * GIB}
PLANS = {
    "vllm": EnginePlan("vllm", "bfloat16", graphs=True, **SIZES),
    "fp8": EnginePlan("vllm", "bfloat16", graphs=True, quantization="fp8", **SIZES),
    "int8": EnginePlan("vllm", "bfloat16", graphs=True, quantization="int8", **SIZES),
    "native": EnginePlan("native", "bfloat16", graphs=True, **SIZES),
}
PROMPT_IDS = range(1000, 150_000)  # every shape has them, and none is special
SEEDS = itertools.count()


def timed(work: Callable[..., object], *arguments: Any) -> float:
    before = time.monotonic()
    work(*arguments)
    torch.cuda.synchronize()
    return time.monotonic() - before


def generate(engine: Engine, work: Workload, log_probs: bool) -> list[tuple[Request, Completion]]:
    """New prompts at each call, so that none is in the cache."""
    generator = np.random.default_rng(next(SEEDS))
    prompts = generator.integers(PROMPT_IDS.start, PROMPT_IDS.stop, (work.prompts, work.prompt_tokens), np.int32)
    sampling = Sampling(ignore_eos=True)
    requests = []
    for index in range(work.prompts * work.responses):
        prompt = prompts[index // work.responses]
        requests.append(Request(index, prompt, work.response_tokens, sampling, index, log_probs))
    engine.add(requests)
    ended = []
    while engine.busy:
        ended += engine.step()
    return [(requests[completion.id], completion) for completion in ended]


@torch.no_grad()
def log_prob_gap(engine: Engine, model: Any) -> float:
    pairs = generate(engine, Workload(8, 1, 100, 64), log_probs=True)
    prompts = [request.prompt_ids for request, _ in pairs]
    responses = [completion.token_ids for _, completion in pairs]
    batch = Batch.from_lists(prompts, range(len(pairs)), responses)
    expected = plain_outputs(model, batch, model.config.get_text_config().vocab_size)["log_probs"].numpy()
    sampled = np.concatenate([completion.log_probs for _, completion in pairs])
    return float(np.abs(sampled - expected).mean())


def start(rank: Rank, shape: str, model: Any, plan: EnginePlan) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        write_tokenizer_of(shape, Path(folder))
        if plan.name == "native":
            return NativeEngine(rank.device, ModelSource(folder), plan, vocabulary_of(shape), [0])
        return VllmEngine(rank, ModelSource(folder), plan, RolloutConfig(), vocabulary_of(shape), [0])


def measure(engine: Engine, model: Any, plan: EnginePlan) -> dict[str, float]:
    """Each time is the shorter of two, because kernels are compiled on their first use."""
    results = {"sync": min(timed(engine.load_weights, model.named_parameters()) for _ in range(2))}
    for name, work in WORKLOADS.items():
        results[name] = min(timed(generate, engine, work, True) for _ in range(2))
        if plan.name == "vllm" and not plan.quantization:  # only 8 bits need them, for importance sampling
            results[f"{name}, no log-probs"] = min(timed(generate, engine, work, False) for _ in range(2))
    return results | {"gap": log_prob_gap(engine, model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--engines", nargs="+", choices=PLANS, default=list(PLANS))
    options = parser.parse_args()
    store, port = open_store("127.0.0.1", 1)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    rank = Rank(0, 1, "cuda", store)
    first = None  # it stays: vLLM's one pool for CUDA graphs cannot be used again once it is empty
    for shape in options.shapes:
        model = random_model(shape)
        for name in options.engines:
            plan = PLANS[name]
            engine = start(rank, shape, model, plan)
            if first is None:
                first = engine
            results = measure(engine, model, plan)
            figures = (f"| {name} {value:.3g}" for name, value in results.items())
            print(shape, plan.name, plan.quantization or plan.dtype, *figures, flush=True)
            del engine
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
