"""A new algorithm, written against the worker groups: train on the best response of each group (Dong et al., 2023).

    python examples/best_of_n.py KEY=VALUE ...

It takes the keys of main_ppo, and gets placement, validation, checkpoints, restarts and logging from the run loop.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean

from verl_like.algorithms.mini_batches import mini_batches
from verl_like.config import load_config
from verl_like.tracking.timings import Timings
from verl_like.trainer.cli import parse_settings, run_command
from verl_like.trainer.job import Progress
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run
from verl_like.trainer.samples import batch_of, groups_of

# With an advantage of 1, the plain policy gradient is the likelihood. No critic is needed.
SETTINGS = {"algorithm.adv_estimator": "grpo", "actor_rollout_ref.actor.policy_loss.loss_mode": "gpg"}


class BestOfN(PpoTrainer):
    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        samples, progress, metrics = self.sample(progress, timed)
        scored = [sample for sample in samples if sample.outcome.score is not None]
        best = [max(group, key=lambda sample: sample.outcome.score) for group in groups_of(scored)]
        batch = batch_of(best)
        if self.roles.reference:  # a worker group is called like one object, whatever the number of devices
            batch = batch.with_tokens(ref_log_probs=self.roles.reference.log_probs(batch).tokens["log_probs"])
        batch = batch.with_tokens(advantages=batch.mask.float())

        self.check_stop()  # until the first update, a pre-emption may drop the step
        updates = self.updates(progress, timed)
        updates.run("actor", self.roles.actor, mini_batches(batch, self.config.actor, seed=(progress.step,)))
        metrics |= {
            "critic/score/mean": fmean(sample.outcome.score for sample in scored),
            "best/score/mean": float(batch.scores.mean()),
        }
        done = replace(progress, step=progress.step + 1, skipped_updates=updates.skipped_in_a_row)
        return done, metrics | updates.metrics


def main(arguments: list[str]) -> int:
    return run(load_config(parse_settings(arguments, __doc__) | SETTINGS), partial(PpoJob, trainer_class=BestOfN))


if __name__ == "__main__":
    run_command(main)
