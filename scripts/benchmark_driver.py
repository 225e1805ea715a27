"""Measure what one training step costs the driver, in CPU time and memory. It needs Linux, and no GPU.

    python scripts/benchmark_driver.py grpo ppo --responses 512 8192 --tokens 4000

The step is the real one, and calls real ranks through Ray. Generation is left out: the scored responses are ready when
the step begins. The ranks compute made-up numbers where they would run a model. Every group has an advantage, so
no response is skipped.

The CPU time is that of all the driver's threads during the step. The peak is the driver's whole resident memory: the
interpreter and its imports, the responses, the step's own data, and the pages of Ray's object store that it touched.
In a command with several workloads or sizes, each peak includes the pages that the earlier ones left resident.
"""

import argparse
import gc
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import verl_like.trainer.ppo_job  # noqa: F401  (a real driver has imported it)
from verl_like.batch import Batch
from verl_like.checkpoints.progress import Progress
from verl_like.config import Config, load_config
from verl_like.controller import ResourcePool, connect
from verl_like.controller.roles import ActorGroup, CriticGroup, ReferenceGroup
from verl_like.data.files import Record
from verl_like.data.prompts import Prompt
from verl_like.dispatch import Output
from verl_like.parallel.hardware import local_hardware
from verl_like.parallel.rank import Rank
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rollout.engine import Completion
from verl_like.sampling.samples import Sample
from verl_like.sharded.replay import Replay
from verl_like.tracking.timings import Timings
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.roles import Roles
from verl_like.workers.actor import ActorWorker
from verl_like.workers.critic import CriticWorker
from verl_like.workers.frozen import ReferenceWorker

GROUP_SIZE = 8
PROMPT_TOKENS = 500
VOCABULARY = 150_000
CHECKED_SAMPLES = 16  # without rollout correction, only a few responses come with the engine's log-probs

GRPO = {"algorithm.adv_estimator": "grpo"}
PPO = {"algorithm.adv_estimator": "gae", "algorithm.lam": 0.95, "critic.model.path": "none"}
CORRECTED = {"actor_rollout_ref.actor.use_kl_loss": True, "algorithm.rollout_correction.rollout_is": "token"}
WORKLOADS: dict[str, dict[str, Any]] = {
    "grpo": GRPO,
    "ppo": PPO,
    "grpo-corrected": GRPO | CORRECTED,  # with a reference policy, and an importance weight on every token
    "ppo-corrected": PPO | CORRECTED,
}


class StubModel:
    """Stands in for a rank's model and for its optimizer."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    def offload(self) -> None:
        """It holds nothing."""

    def infer(self, batch: Batch, *columns: str, may_stop: bool = True) -> Output:
        near_the_engine = -batch.response_ids / VOCABULARY - 0.001 * (batch.response_ids % 7)
        return Output({name: near_the_engine.clone() for name in columns}, {}, {})

    def update(self, mini_batch: Batch, loss: Any, lr: float, *columns: str) -> Output:
        return Output(self.infer(mini_batch, *columns).tokens, {}, {"grad_norm": 1.0})


class Stubbed:
    """Keeps a worker's methods, and gives it no model."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.model: Any = StubModel(rank)
        self.learner: Any = StubModel(rank)
        self._replay = Replay(self.model, "disabled")
        self._loss: Any = None
        self._columns = ["log_probs", "entropy"]


class StubActor(Stubbed, ActorWorker):
    pass


class StubCritic(Stubbed, CriticWorker):
    pass


class StubReference(Stubbed, ReferenceWorker):
    pass


class ReadySamples(PpoTrainer):
    def sample(self, progress: Progress, timed: Timings) -> tuple[list[Sample], Progress, dict[str, float]]:
        return self.last_samples, progress, {}


@dataclass(frozen=True)
class Cost:
    cpu_seconds: list[float]  # of each step
    peak_bytes: int
    object_store_bytes: int


def config_of(workload: str, responses: int, tokens: int, mini_batches: int) -> Config:
    prompts = responses // GROUP_SIZE
    sizes = {
        "data.train_files": "none",
        "data.train_batch_size": prompts,
        "data.max_prompt_length": PROMPT_TOKENS,
        "data.max_response_length": tokens,
        "actor_rollout_ref.model.path": "none",
        "actor_rollout_ref.rollout.n": GROUP_SIZE,
        "actor_rollout_ref.actor.ppo_mini_batch_size": prompts // mini_batches,
    }
    return load_config(sizes | WORKLOADS[workload])


def scored_samples(config: Config) -> list[Sample]:
    generator = np.random.default_rng(0)
    responses = config.data.train_batch_size * GROUP_SIZE
    checked_stride = 1 if config.algorithm.rollout_correction.on else max(1, responses // CHECKED_SAMPLES)
    attempt = Attempt("made up", "made up", "", None, {})
    samples: list[Sample] = []
    for group in range(config.data.train_batch_size):
        prompt_ids = generator.integers(VOCABULARY, size=PROMPT_TOKENS, dtype=np.int32)
        prompt = Prompt(Record("made up", f"row {group + 1}", {}), "", prompt_ids, "made up", None, {})
        for _ in range(GROUP_SIZE):
            token_ids = generator.integers(VOCABULARY, size=config.data.max_response_length, dtype=np.int32)
            log_probs = None
            if len(samples) % checked_stride == 0:
                log_probs = (-token_ids / VOCABULARY).astype(np.float32)
            completion = Completion(len(samples), token_ids, log_probs, "length")
            samples.append(Sample(prompt, group, completion, attempt, Outcome.of(generator.random())))
    return samples


def memory(field: str) -> int:
    """In bytes, as the kernel counts it for this process."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def measure(config: Config, pool: ResourcePool, steps: int) -> Cost:
    roles = Roles(
        actor=ActorGroup(pool, "actor", StubActor),
        reference=ReferenceGroup(pool, "reference", StubReference) if config.uses_reference else None,
        critic=CriticGroup(pool, "critic", StubCritic) if config.uses_critic else None,
    )
    job: Any = SimpleNamespace(config=config, tokenizer=None, shapes={}, total_steps=steps)
    plan: Any = SimpleNamespace(hardware=local_hardware("cpu", 1, pool.size))
    no_engines: Any = SimpleNamespace(service=SimpleNamespace(publish=lambda version, timed: None))
    trainer = ReadySamples(job, plan, roles, no_engines, lambda: None)
    trainer.last_samples = scored_samples(config)

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    seconds = []
    for step in range(steps):
        start = time.process_time()
        trainer.step(Progress("benchmark", step), Timings())
        seconds.append(time.process_time() - start)
    return Cost(seconds, memory("VmHWM"), memory("RssShmem"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--responses", type=int, nargs="+", default=[8192], help=f"in groups of {GROUP_SIZE}")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4000], help="of each response")
    parser.add_argument("--mini-batches", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    if not 0 < options.mini_batches * GROUP_SIZE <= min(options.responses):
        parser.error(f"--responses must give each of the --mini-batches a group of {GROUP_SIZE}")

    sizes = [(responses, tokens) for responses in options.responses for tokens in options.tokens]
    torch.set_num_threads(1)  # as in a run
    with connect({"num_cpus": options.ranks}), ResourcePool("cpu", 1, options.ranks) as pool:
        pool.join()
        gc.freeze()  # as in a run
        print(f"The interpreter, its imports and Ray take {memory('VmRSS') / 1e9:.2f} GB.\n")
        print(
            "| workload | responses | tokens each | CPU seconds of each step | GB at the peak | of it, object store |"
        )
        print("|---|---|---|---|---|---|")
        for responses, tokens in sizes:
            for workload in options.workloads:
                with pool.borrowed():
                    cost = measure(config_of(workload, responses, tokens, options.mini_batches), pool, options.steps)
                seconds = ", ".join(f"{step:.2f}" for step in cost.cpu_seconds)
                print(
                    f"| {workload} | {responses} | {tokens} | {seconds} "
                    f"| {cost.peak_bytes / 1e9:.2f} | {cost.object_store_bytes / 1e9:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
