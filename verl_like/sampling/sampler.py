"""Scored responses to given rows, all drawn by one version of the weights: for validation, and for baselines."""

from collections.abc import Sequence
from dataclasses import dataclass

from verl_like.data.prompts import Prompts
from verl_like.sampling.groups import Group, GroupMaker, Purpose
from verl_like.sampling.samples import Sample
from verl_like.sampling.service import RolloutService
from verl_like.tracking.timings import Timings


@dataclass
class Sampler:
    service: RolloutService
    maker: GroupMaker

    def sample(self, data: Prompts, rows: Sequence[int], step: int, timed: Timings, purpose: Purpose) -> list[Sample]:
        """The samples of each row in turn. Any groups that are in flight for training go on meanwhile."""
        groups = [self.maker.make(data[row], row, purpose, step) for row in rows]
        self.service.submit(groups)

        def all_are_scored() -> bool:
            report_responses(groups, timed)
            if not all(group.has_ended for group in groups):
                return False
            self.service.score_batch(groups)
            return all(self.service.samples_of(group) for group in groups)

        self.service.wait_until(all_are_scored, timed)
        self.service.scoring.warn_of_failures([score for group in groups for score in group.scores])
        return [sample for group in groups for sample in group.samples or ()]


def report_responses(groups: Sequence[Group], timed: Timings) -> None:
    timed.report(sum(group.ended for group in groups), sum(len(group.responses) for group in groups))
