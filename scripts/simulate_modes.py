"""A simulation of each training mode on many GPUs: the real rollout service, with simulated engines and trainer.

    python -m scripts.simulate_modes [--engines 8 64 512] [--modes sync ...] [KEY=VALUE ...]

Each engine's part of a step is the benchmark's `reasoning` workload: 16 prompts with 8 responses each.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from types import SimpleNamespace

import numpy as np

from scripts.simulated_engines import Costs, InstantScoring, SimulatedEngines
from verl_like.checkpoints.progress import Progress
from verl_like.commands.cli import parse_settings
from verl_like.config import Config, load_config
from verl_like.planning.plan import EnginePlan
from verl_like.sampling.async_batches import AsyncBatches
from verl_like.sampling.groups import GroupMaker, TrainingGroups
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.service import RolloutService
from verl_like.sampling.staleness import StalenessBound
from verl_like.sampling.sync_batches import SyncBatches
from verl_like.tracking.timings import Timings

MODES = ("sync", "colocate_async", "separate_async")
PROMPT_TOKENS = 105
TRAINER_SECONDS_PER_TOKEN = 13.2 / 200_000  # old log-probs and the update, on one H200
SYNC_SECONDS = 0.5  # for 8 GB of weights; assumed, and not measured
TRAINERS_PER_ENGINE = 0.75  # with separate pools; it about balances them
WARM_UP_STEPS = 4
DRAINING_STEPS = 4  # the queue empties towards the last step


@dataclass
class Rows:
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> SimpleNamespace:
        return SimpleNamespace(ids=np.full(PROMPT_TOKENS, row, np.int32), images=None)


class Simulation:
    def __init__(self, config: Config, engines: SimulatedEngines, costs: Costs, rows: int) -> None:
        self.config = config
        self.engines = engines
        self.service = RolloutService(engines, InstantScoring(), lambda: None)
        sampler = Sampler(self.service, GroupMaker(config, None))
        self.batches = SyncBatches(config, sampler, Rows(rows))
        if config.trainer.v1.is_async:
            engine = EnginePlan(responses_in_flight=costs.rows)
            plan = SimpleNamespace(engine=engine, engine_ranks=engines.count)
            bound = StalenessBound.of(config, plan, config.trainer.total_training_steps)
            self.batches = AsyncBatches(config, sampler, Rows(rows), bound)
        self.progress = Progress("simulation")
        self.training_seconds = 0.0

    def steps(self, seconds_per_token: float) -> Iterator[TrainingGroups]:
        while self.progress.step < self.config.trainer.total_training_steps:
            self.service.publish(self.progress.step, Timings())
            taken = self.batches.take(self.progress, Timings())
            self._train(tokens_of(taken) * seconds_per_token)
            self.progress = replace(self.progress, step=self.progress.step + 1, position=taken.position, queue=None)
            self.service.publish(self.progress.step, Timings())
            yield taken

    def _train(self, seconds: float) -> None:
        self.training_seconds += seconds
        end = self.engines.now + seconds
        while self.engines.now < end and not self.engines.shares_devices:
            self.service.tend()
            self.engines.tick()
        self.engines.now = max(self.engines.now, end)


def tokens_of(taken: TrainingGroups) -> int:
    return sum(len(sample.completion.token_ids) for sample in taken.samples)


def settings_for(mode: str, prompts: int, steps: int) -> dict[str, object]:
    return {
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.model.path": "simulated",
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.nnodes": int(mode == "separate_async"),
        "data.train_batch_size": prompts,
        "data.max_response_length": 8192,
        "trainer.total_training_steps": steps,
        "trainer.v1.trainer_mode": mode,
    }


def measure(mode: str, count: int, steps: int, overrides: dict[str, object]) -> str:
    """A row of the table, from the steps between the warm-up and the draining."""
    all_steps = WARM_UP_STEPS + steps + DRAINING_STEPS
    config = load_config(settings_for(mode, 16 * count, all_steps) | overrides)
    is_separate = config.trainer.v1.is_separate
    trainers = round(count * TRAINERS_PER_ENGINE) if is_separate else count
    gpus = count + trainers if is_separate else count
    engines = SimulatedEngines(count, not is_separate, Costs(), SYNC_SECONDS)
    simulation = Simulation(config, engines, Costs(), rows=config.data.train_batch_size * all_steps)

    marks = []
    tokens = []
    staleness = []
    for taken in simulation.steps(TRAINER_SECONDS_PER_TOKEN / trainers):
        marks.append((engines.now, engines.busy_seconds + simulation.training_seconds * trainers))
        tokens.append(tokens_of(taken))
        staleness.append(taken.metrics.get("training/off_policy/token_staleness", 0.0))
        if len(marks) == WARM_UP_STEPS + steps:
            break
    seconds, busy_seconds = np.subtract(marks[-1], marks[WARM_UP_STEPS - 1])
    idle_share = 1 - busy_seconds / (seconds * gpus)
    rate = sum(tokens[WARM_UP_STEPS:]) / seconds / gpus
    return f"| {count} | `{mode}` | {gpus} | {idle_share:.0%} | {rate:,.0f} | {fmean(staleness[WARM_UP_STEPS:]):.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--steps", type=int, default=8, help="that are measured")
    options, overrides = parser.parse_known_args()
    print(
        "| engines | mode | GPUs | idle share | tokens a second per GPU | mean staleness |\n|---|---|---|---|---|---|"
    )
    for count in options.engines:
        for mode in options.modes:
            print(measure(mode, count, options.steps, parse_settings(overrides)), flush=True)


if __name__ == "__main__":
    main()
