"""Rules that tie routing replay and the sampling mask to other settings."""

import logging
from collections.abc import Iterator

from verl_like.config.schema import Config
from verl_like.errors import InputError

log = logging.getLogger(__name__)
MODE = "actor_rollout_ref.actor.router_replay.mode"
REPORTS = "actor_rollout_ref.rollout.enable_rollout_routing_replay"
MASK = "actor_rollout_ref.rollout.keep_sampling_mask"
# With the mask: the top-k that applies where none is set, and the largest one.
DEFAULT_KEPT = 128
MOST_KEPT = 1024


def check(config: Config) -> None:
    problems = list(_problems(config))
    if problems:
        raise InputError("\n".join(problems))
    for warning in _warnings(config):
        log.warning(warning)


def _problems(config: Config) -> Iterator[str]:
    mode = config.actor.router_replay.mode
    rollout = config.rollout
    if mode in ("R3", "measure") and not rollout.enable_rollout_routing_replay:
        yield f"{MODE}={mode} needs the engine's routes, which {REPORTS}=false turns off."
    if mode == "R2" and config.algorithm.rollout_correction.bypass_mode:
        yield f"{MODE}=R2 records the pass that algorithm.rollout_correction.bypass_mode=true leaves out. Use R3."
    if rollout.keep_sampling_mask and rollout.top_k > MOST_KEPT:
        yield f"{MASK} sends the kept ids with each token, so top_k can be at most {MOST_KEPT}, not {rollout.top_k}."


def _warnings(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if not rollout.keep_sampling_mask:
        return
    cuts = rollout.top_k > 0 or rollout.top_p < 1 or rollout.min_p > 0
    if not (cuts and rollout.do_sample and rollout.temperature):
        yield f"No effect: {MASK} (sampling is not truncated by top_k, top_p or min_p)."
    elif rollout.top_k < 1:
        yield f"{MASK} sends the kept ids with each token, so top_k={DEFAULT_KEPT} applies. Set up to {MOST_KEPT}."
