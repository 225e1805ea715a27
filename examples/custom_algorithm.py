"""An estimator and a policy loss of your own.

algorithm.adv_estimator=examples/custom_algorithm.py:above_the_worst
actor_rollout_ref.actor.policy_loss.loss_mode=examples/custom_algorithm.py:capped_reinforce
+actor_rollout_ref.actor.weight_cap=2
"""

from torch import Tensor

from verl_like.algorithms.advantages import GroupStatistics
from verl_like.algorithms.policy_losses import Columns, ratio_of
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.config.roles import ActorConfig


def above_the_worst(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """It sees a whole step, and gives one advantage per token."""
    group = GroupStatistics(batch)
    return batch.spread(group.reward + group.max(-group.reward))


def capped_reinforce(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """It sees whole responses, and gives one loss per token. The trainer masks and averages."""
    weight = ratio_of(log_probs, tokens).detach().clamp(max=getattr(config, "weight_cap", 1.0))
    return -weight * tokens["advantages"] * log_probs


capped_reinforce.needs_zero_advantages = False  # responses without an advantage may be skipped
