"""Checking the reward function against the rows, before any model loads."""

import difflib
import logging
from collections.abc import Sequence

import numpy as np

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt, Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError, excerpt
from verl_like.rewards.outcome import TRAJECTORY
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.signature import KEY, ROUTER_ADDRESS
from verl_like.rollout.engine import Completion
from verl_like.sampling.attempts import BUILT_IN_ARGUMENTS, Attempts

log = logging.getLogger(__name__)

MADE_UP_RESPONSE = "This response is made up. The answer is 42."


def check_reward(config: Config, tokenizer: Tokenizer, rewards: RewardPool, sets: Sequence[Prompts]) -> None:
    """`sets` are the rows that the function will score. Only a dry run calls the function."""
    for prompts in sets:
        _check_columns(rewards, prompts)
    loops_may_score = config.rollout.agent.has_own_loops and not config.reward.has_users_code
    if not config.trainer.dry_run or loops_may_score:
        return
    if config.reward.reward_model.enable and (rewards.needs.takes_judge or rewards.needs.takes_address):
        log.info("Reward: the function is not tried, because a dry run does not load its judge.")
    else:
        _call_once(config, tokenizer, rewards, sets[0][0])


def _check_columns(rewards: RewardPool, prompts: Prompts) -> None:
    """A column that only some rows lack is None for them."""
    missing = rewards.needs.required.keys() - {*BUILT_IN_ARGUMENTS, TRAJECTORY}
    if rewards.style == "trl":
        missing.discard("ground_truth")
    columns: set[str] = set()
    for index in range(len(prompts)):
        columns.update(prompts[index].record.columns)
        if missing <= columns:
            return
    name = min(missing - columns)
    nearest = difflib.get_close_matches(name, columns, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if name in ("judge", ROUTER_ADDRESS, "reward_model_tokenizer"):
        hint = " For a judge, set reward.judge.url, or reward.reward_model.enable with a generative model."
    raise InputError(
        f"{KEY}: {rewards.needs.required[name]} has the argument {name!r}, which is no column of {prompts.key} and "
        f"is not in reward.custom_reward_function.reward_kwargs.{hint} "
        f"The columns are: {excerpt(', '.join(sorted(columns)), 300)}."
    )


def _call_once(config: Config, tokenizer: Tokenizer, rewards: RewardPool, prompt: Prompt) -> None:
    attempt = Attempts(config, tokenizer, rewards).of(prompt, _made_up_completion(config, tokenizer, prompt))
    copies = config.rollout.n if rewards.batched else 1  # such a function may count on whole groups
    futures = [rewards.submit(attempt) for _ in range(copies)]
    rewards.flush(futures)
    outcome = futures[0].result()
    trial = f"the made-up response {MADE_UP_RESPONSE!r} to {prompt.record}"
    if outcome.failure is None:
        log.info("Reward: %s scores %g.", trial, outcome.score)
        return
    if outcome.failure == "fatal":
        raise InputError(f"{KEY}: the function failed on {trial}: {outcome.detail}.")
    if outcome.failed_lookup and not _episodes_add_fields(config):
        raise InputError(
            f"{KEY}: the function reads {outcome.failed_lookup}, which it does not get for {prompt.record}. "
            f"On a made-up response {outcome.detail}"
        )
    note = "That row has no ground truth (data.answer_key). " if prompt.ground_truth is None else ""
    message = "The reward function failed on %s: %s\n%sThe response alone may be the cause. In training, %s applies."
    policy = f"on_{outcome.failure}"
    log.warning(message, trial, outcome.detail, note, f"reward.{policy}={getattr(config.reward, policy)}")


def _episodes_add_fields(config: Config) -> bool:
    """Users' loops and tool classes can add entries to `extra_info`, which only a real episode would show."""
    return bool(config.rollout.agent.has_own_loops or config.rollout.multi_turn.tool_config_path)


def _made_up_completion(config: Config, tokenizer: Tokenizer, prompt: Prompt) -> Completion:
    ids = np.array(tokenizer.encode([MADE_UP_RESPONSE], [True])[0], np.int32)
    if not config.rollout.runs_agents:
        return Completion(id=0, token_ids=ids, log_probs=None, finish_reason="stop")
    return Episode(
        id=0,
        token_ids=ids,
        log_probs=None,
        finish_reason="stop",
        prompt_ids=prompt.ids,
        mask=np.ones(len(ids), bool),
        num_turns=2,
        reward=None,
        extra_fields={"tool_rewards": [], "turn_scores": []},
        calls=[],
    )
