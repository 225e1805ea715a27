"""The learning rate as a function of the training step."""

import math

from verl_like.config.roles import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """`step` counts from 1."""
    elapsed = step - 1 if config.zero_indexed_step else step
    warmup = config.lr_warmup_steps
    if warmup is None or warmup < 0:
        warmup = int(config.lr_warmup_steps_ratio * total_steps)
    if elapsed < warmup:
        return config.lr * elapsed / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    floor = config.min_lr_ratio or 0.0
    progress = (elapsed - warmup) / max(1, total_steps - warmup)
    wave = math.cos(2 * math.pi * config.num_cycles * progress)
    return config.lr * max(floor, (1 + floor) / 2 + (1 - floor) / 2 * wave)
