"""On-policy distillation (Agarwal et al., 2024): what each teacher is shown, and the loss on one micro-batch."""

from dataclasses import replace

import torch
from torch import Tensor

from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.losses import TEACHER_PROMPTS, actor_loss, token_means
from verl_like.algorithms.policy_losses import Columns, vanilla
from verl_like.batch import Batch
from verl_like.config.distillation import DistillationLossConfig
from verl_like.config.roles import ActorConfig

PREFIX = "distillation/"
SMALLEST = PREFIX + "loss_min"
LARGEST = PREFIX + "loss_max"
TOP_K_METRICS = ("student_mass", "teacher_mass", "overlap_ratio")


def shown_to_teacher(batch: Batch, samples: Tensor) -> Batch:
    """These samples of one teacher, after its privileged prompts if it has any."""
    part = batch.keep([TEACHER_PROMPTS]).select(samples)
    privileged = part.extras[TEACHER_PROMPTS].of_responses if TEACHER_PROMPTS in part.extras else ()
    part = part.keep(())
    if not any(map(len, privileged)):
        return part
    first_samples = torch.searchsorted(part.groups, torch.arange(part.num_groups))
    prompts = [torch.tensor(privileged[sample]) for sample in first_samples.tolist()]
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    return replace(part, prompt_ids=torch.cat(prompts), prompt_lengths=lengths)


def student_loss(
    outputs: Columns, tokens: Columns, actor: ActorConfig, config: DistillationLossConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Like `actor_loss`, except that the metrics `SMALLEST` and `LARGEST` are no sums."""
    loss, metrics = _distillation_loss(outputs, tokens, config)
    metrics = {PREFIX + name: value for name, value in metrics.items()}
    if not config.use_task_rewards:
        return loss, metrics
    task_loss, task_metrics = actor_loss(outputs, tokens, actor)
    return task_loss + config.distillation_loss_coef * loss, task_metrics | metrics


def _distillation_loss(
    outputs: Columns, tokens: Columns, config: DistillationLossConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    mask = tokens["mean_weights"] != 0
    log_probs = torch.where(mask, outputs["log_probs"], 0)
    if config.reads_logits:
        per_token = torch.where(mask, outputs["teacher_kl"], 0)
        averaged = {name: outputs[name] for name in TOP_K_METRICS if name in outputs}
    else:
        teacher_log_probs = torch.where(mask, tokens["teacher_log_probs"], 0)
        per_token = kl_estimate(log_probs, teacher_log_probs, config.loss_mode)
        averaged = {"abs_loss": per_token.abs()}
    smallest = torch.where(mask, per_token, torch.inf).min()
    largest = torch.where(mask, per_token, -torch.inf).max()

    if config.loss_max_clamp:
        per_token = per_token.clamp(-config.loss_max_clamp, config.loss_max_clamp)
    if config.use_policy_gradient:
        old_log_probs = torch.where(mask, tokens.get("old_log_probs", log_probs.detach()), 0)
        columns = {"advantages": -per_token.detach(), "old_log_probs": old_log_probs}
        per_token, flags = vanilla(log_probs, columns, _clipping(config))
        per_token = per_token * tokens.get("rollout_weights", 1)
        averaged |= {"pg_clipfrac": flags["pg_clipfrac"], "ppo_kl": old_log_probs - log_probs}

    loss = (per_token * tokens["loss_weights"]).sum()
    return loss, {"loss": loss, "loss_min": smallest, "loss_max": largest, **token_means(averaged, tokens)}


def _clipping(config: DistillationLossConfig) -> ActorConfig:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    return ActorConfig(clip_ratio_low=low, clip_ratio_high=high, clip_ratio_c=3.0)
