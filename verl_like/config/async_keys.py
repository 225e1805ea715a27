"""The keys of verl's asynchronous trainers, as the modes of `trainer.v1`."""

from typing import Any

from verl_like.config.keys import Rule
from verl_like.errors import InputError

MODE = "trainer.v1.trainer_mode"
WARMUP = "trainer.v1.separate_async.num_warmup_batches"
CORRECTION = "algorithm.rollout_correction."
HYBRID_ENGINE = "actor_rollout_ref.hybrid_engine"

SPELLINGS = {
    "rollout.nnodes": "A.rollout.nnodes",
    "rollout.n_gpus_per_node": "A.rollout.n_gpus_per_node",
    "rollout.test_freq": "trainer.test_freq",
    "rollout.total_epochs": "trainer.total_epochs",
}

TRANSLATIONS = {
    "rollout.{nnodes,n_gpus_per_node}": "the one-step-off trainer: `separate_async`, with a staleness threshold of 2",
    "async_training.{require_batches,trigger_parameter_sync_step}": "`separate_async`; times the mini-batch size, "
    "they give `data.train_batch_size`",
    "async_training.staleness_threshold": "`separate_async.num_warmup_batches`",
    "rollout.total_rollout_steps": "prompts in all: divided by the batch size, `trainer.total_training_steps`",
    "A.hybrid_engine": "false needs `separate_async`, where the trainer's ranks never generate",
}

WITHOUT_EFFECT = (
    Rule(
        "{trainer.v1.sampler.max_off_policy_strategy,async_training.partial_rollout}",
        "no response is dropped: a paused one goes on, and a step waits for a group that would grow too old",
    ),
    Rule(
        "trainer.v1.separate_async.{parameter_sync_step,hybrid_rollout}",
        "the engines take new weights after each step, and the trainer's ranks never generate",
    ),
    Rule("async_training.use_rollout_log_probs", "the engine's log-probs always correct for tokens of older weights"),
    Rule(
        "{async_training.{use_trainer_do_validate,checkpoint_engine},rollout.n,trainer.v1.sampler.sampler_kwargs}",
        "it concerns verl's inner workings",
    ),
)


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `TRANSLATIONS`. What the user gave wins over what follows from it."""
    given = dict(given)
    implied: dict[str, Any] = {}
    if any(key.startswith("async_training.") or key == "rollout.total_rollout_steps" for key in given):
        implied = _fully_async(given)
    elif given.keys() & SPELLINGS.keys():
        implied = {MODE: "separate_async", WARMUP: 1, "trainer.v1.sampler.max_off_policy_threshold": 2}
    if implied:
        implied["actor_rollout_ref.rollout.nnodes"] = 1
    settings = implied | given

    mode = settings.get(MODE, "sync")
    if settings.pop(HYBRID_ENGINE, True) is False and mode != "separate_async":
        raise InputError(f"{HYBRID_ENGINE}=false needs {MODE}=separate_async, and actor_rollout_ref.rollout.nnodes.")
    if mode != "sync" and not settings.get(CORRECTION + "bypass_mode"):
        settings.setdefault(CORRECTION + "rollout_is", "token")
    return settings


def _fully_async(given: dict[str, Any]) -> dict[str, Any]:
    """Removes that trainer's keys from `given`. One of our steps is what it trains between two transfers of weights."""
    fetched = _count("async_training.require_batches", given.pop("async_training.require_batches", 1))
    sync_key = "async_training.trigger_parameter_sync_step"
    fetches = _count(sync_key, given.pop(sync_key, 4))
    mini_key = "actor_rollout_ref.actor.ppo_mini_batch_size"
    batch_size = fetches * fetched * _count(mini_key, given.get(mini_key, 256))
    if given.get("data.train_batch_size") == 0:
        del given["data.train_batch_size"]
    if given.get("data.gen_batch_size") == 1:
        del given["data.gen_batch_size"]

    implied = {
        MODE: "separate_async",
        WARMUP: given.pop("async_training.staleness_threshold", 0.1),
        "data.train_batch_size": batch_size,
    }
    prompts = given.pop("rollout.total_rollout_steps", None)
    if prompts is not None:
        implied["trainer.total_training_steps"] = max(1, _count("rollout.total_rollout_steps", prompts) // batch_size)
    return implied


def _count(key: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{key}={value}: it should be a whole number of at least 1.")
    return value
