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
        return config.lr_warmup_init + (config.lr - config.lr_warmup_init) * elapsed / warmup
    if config.lr_scheduler_type == "constant" or not config.lr:
        return config.lr

    floor = config.min_lr / config.lr if config.min_lr else config.min_lr_ratio or 0.0
    if config.lr_decay_steps and elapsed > config.lr_decay_steps:
        return config.lr * floor
    progress = (elapsed - warmup) / max(1, (config.lr_decay_steps or total_steps) - warmup)
    if config.lr_scheduler_type == "linear":
        factor = 1 - (1 - floor) * progress
    elif config.lr_scheduler_type == "inverse_square_root":
        factor = math.sqrt(max(warmup, 1) / max(elapsed, 1))
    else:
        wave = math.cos(2 * math.pi * config.num_cycles * progress)
        factor = (1 + floor) / 2 + (1 - floor) / 2 * wave
    return config.lr * max(floor, factor)
