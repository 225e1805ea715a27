"""The bound on staleness, kept by admitting groups late and never by dropping one.

Dropping what is late would drop the long answers, and teach brevity. So each group gets a deadline when it starts, and
no more are started than the steps until then can train.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from verl_like.config import Config
from verl_like.planning.plan import Plan

USUAL_BATCHES_IN_FLIGHT = 3  # most responses are far below the limit, or have ended and wait for their group
MOST_BATCHES_IN_FLIGHT = 4  # unless the user asks for more: beyond this, tokens grow older and little time is saved


@dataclass(frozen=True)
class StalenessBound:
    batch_size: int
    threshold: float  # a group that starts in step s is trained by step s + threshold - 1
    most_in_flight: int  # groups that were started and are not yet trained
    last_step: int

    @classmethod
    def of(cls, config: Config, plan: Plan, last_step: int) -> "StalenessBound":
        assert plan.engine is not None
        responses_in_flight = plan.engine.responses_in_flight * plan.engine_ranks // plan.engine.tensor_parallel
        batch_size = config.data.train_batch_size
        threshold = config.trainer.v1.sampler.max_off_policy_threshold or math.inf
        warmup_batches = config.trainer.v1.warmup_batches
        if warmup_batches is None:
            # One batch below the threshold leaves a long group time to be overtaken.
            batches_that_fit = responses_in_flight / (batch_size * config.rollout.n)
            wanted = max(batches_that_fit, USUAL_BATCHES_IN_FLIGHT)
            batches = max(2, min(wanted, threshold - 1, MOST_BATCHES_IN_FLIGHT))
        else:
            batches = 1 + warmup_batches
        return cls(batch_size, threshold, math.floor(min(batches, threshold) * batch_size), last_step)

    def room(self, in_flight: int, version: int, next_step: int) -> int:
        """How many groups may start now, under the weights of `version`."""
        deadline = min(version + self.threshold, self.last_step)
        steps_left = int(deadline) - next_step + 1
        return max(0, min(self.most_in_flight, steps_left * self.batch_size) - in_flight)

    def choose(self, start_versions: Sequence[int], is_ready: Sequence[bool], step: int) -> list[int] | None:
        """The places of the groups to train in `step`, among those in flight, which are oldest first.

        They are the oldest that are ready. None if there are too few, or if others would then miss their deadlines.
        """
        chosen = [place for place, ready in enumerate(is_ready) if ready][: self.batch_size]
        if len(chosen) < self.batch_size:
            return None
        left_behind = 0
        for place in range(chosen[-1]):
            if is_ready[place]:
                continue
            left_behind += 1
            steps_left = start_versions[place] + self.threshold - step
            if left_behind > steps_left * self.batch_size:
                return None
        return chosen

    def describe(self) -> str:
        bound = "with no bound on their age"
        if self.threshold < math.inf:
            bound = f"each trained at most {self.threshold - 1} step(s) after the one in which it starts"
        return f"Up to {self.most_in_flight} prompts are in flight, {bound}."
