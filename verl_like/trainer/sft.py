"""Supervised fine-tuning on the actor's code: the plain policy gradient, with an advantage of 1 on every token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from verl_like.algorithms.mini_batches import weighted
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.sft import SftConfig
from verl_like.controller import ResourcePool
from verl_like.controller.roles import ActorGroup
from verl_like.data.examples import Example, Examples
from verl_like.data.order import Order, Position
from verl_like.models.admission import admitted_shape
from verl_like.planning.plan import Hardware, Plan
from verl_like.planning.planner import make_plan
from verl_like.tracking.timings import Timings
from verl_like.tracking.tracker import Tracker
from verl_like.trainer.inputs import check_length, count_steps, policy_and_tokenizer
from verl_like.trainer.job import Progress
from verl_like.trainer.roles import start_actor
from verl_like.trainer.updates import Updates

NEVER = 2**62  # as a frequency, this leaves only the last step
VALIDATED_AT_ONCE = 1024


class SftJob:
    last_position: Position | None = None

    def __init__(self, config: SftConfig) -> None:
        policy, tokenizer = policy_and_tokenizer(config)
        # Nothing is sampled, so the loss runs over all logits, as in transformers.
        self.shapes = {"actor": admitted_shape(config, policy, 2**31)}
        self.sources = {"actor": policy}
        self.train = None if config.trainer.val_only else Examples(config.data, tokenizer, "train")
        self.val = Examples(config.data, tokenizer, "val") if config.data.val_files else None
        rows = len(self.train or ())
        batch_size = config.data.train_batch_size
        self.total_steps = count_steps(config, rows, batch_size) if self.train else 0
        self.longest = max(examples.longest for examples in (self.train, self.val) if examples)
        check_length(policy, self.longest, "Lower data.max_length")

        steps_per_epoch = max(1, rows // batch_size)
        save_freq = _in_steps(config.trainer.save_freq, steps_per_epoch)
        test_freq = _in_steps(config.trainer.test_freq, steps_per_epoch) if self.val else -1
        trainer = config.trainer.model_copy(update={"save_freq": save_freq, "test_freq": test_freq})
        self.config: Config = config.model_copy(update={"trainer": trainer})

    def describe(self) -> str:
        return (
            f"Data: {len(self.train or ())} training rows, {len(self.val or ())} validation rows, the longest of "
            f"{self.longest} tokens.\n"
            f"Steps: {self.total_steps}, each one update of {self.config.data.train_batch_size} rows."
        )

    def plan(self, hardware: Hardware) -> Plan:
        return make_plan(self.config, hardware, self.shapes, self.longest, generates=False)

    def start(self, pool: ResourcePool, plan: Plan) -> "SftTrainer":
        actor = start_actor(pool, self.config, self.sources["actor"], plan, self.shapes["actor"].vocabulary, 1.0)
        return SftTrainer(self, plan, {"actor": actor})

    def close(self) -> None:
        """It holds nothing."""


@dataclass
class SftTrainer:
    job: SftJob
    plan: Plan
    learners: dict[str, ActorGroup]
    last_samples = ()

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        job = self.job
        config = job.config
        data = job.train
        assert data is not None
        order = Order(len(data), config.data.order_seed, config.data.shuffle)
        rows, position = order.take(progress.position, config.data.train_batch_size)
        batch = batch_of([data[row] for row in rows])
        updates = Updates(config, self.plan, job.shapes, progress, job.total_steps, timed)
        mini_batch = weighted(batch.with_tokens(advantages=batch.mask.float()), config.actor)
        updates.run("actor", self.learners["actor"], [mini_batch])

        lr = updates.metrics["actor/lr"]
        metrics = {
            "train/loss": updates.metrics.get("actor/pg_loss", math.nan),
            "train/grad_norm": updates.metrics.get("actor/grad_norm", math.nan),
            "train/lr": lr,
            "train/lr(1e-3)": lr * 1e3,
            "perf/total_num_tokens": batch.num_tokens + len(batch.prompt_ids),
        }
        metrics |= {name: value for name, value in updates.metrics.items() if name.startswith("perf/")}
        after = replace(progress, step=progress.step + 1, position=position, skipped_updates=updates.skipped_in_a_row)
        return after, metrics

    def queue_state(self, progress: Progress) -> None:
        """Nothing is generated."""

    def validate(self, step: int, tracker: Tracker) -> dict[str, float]:
        """The mean over all trained tokens of the set."""
        data = self.job.val
        assert data is not None
        size = self.job.config.data.val_batch_size or VALIDATED_AT_ONCE
        total_loss = 0.0
        tokens = 0
        for start in range(0, len(data), size):
            batch = batch_of([data[row] for row in range(start, min(start + size, len(data)))])
            log_probs = self.learners["actor"].log_probs(batch).tokens["log_probs"]
            total_loss -= float(log_probs.double().sum())
            tokens += int(batch.mask.sum())
        return {"val/loss": total_loss / tokens}


def _in_steps(frequency: int | str, steps_per_epoch: int) -> int:
    if isinstance(frequency, str):  # "after_each_epoch"
        return steps_per_epoch
    return frequency if frequency > 0 else NEVER


def batch_of(examples: Sequence[Example]) -> Batch:
    """What comes before an example's first trained token is its prompt."""
    prompts = []
    responses = []
    masks = []
    images = []
    for example in examples:
        start = int(example.mask.argmax())
        prompts.append(example.ids[:start])
        responses.append(example.ids[start:])
        masks.append(example.mask[start:])
        images.append(tuple(image.loaded() for image in example.images))
    batch = Batch.from_lists(prompts, range(len(examples)), responses)
    return batch.with_tokens(mask=torch.from_numpy(np.concatenate(masks))).with_pictures(images)
