"""Users' reward manager classes, in verl's two forms. Each becomes a reward function of the matching style."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from omegaconf import OmegaConf

from verl_like.config.reward import BUILT_IN_MANAGERS, RewardConfig
from verl_like.errors import InputError, users_traceback
from verl_like.rewards.data_proto import DataProto, data_proto_of
from verl_like.rewards.outcome import TRAJECTORY, Attempt
from verl_like.rewards.resources import Resources
from verl_like.user_code import load_module, load_object

log = logging.getLogger(__name__)
KEY = "reward.reward_manager"

_registered: dict[str, type] = {}


class AbstractRewardManager:
    """The old form: one call scores a whole batch."""

    def __init__(
        self, tokenizer: Any, num_examine: int, compute_score: Any, reward_fn_key: str = "data_source", **_: Any
    ) -> None:
        self.tokenizer = tokenizer
        self.num_examine = num_examine
        self.compute_score = compute_score
        self.reward_fn_key = reward_fn_key

    def __call__(self, data: DataProto, return_dict: bool = False) -> Any:
        """A tensor with a row for each response, or a dict with `reward_tensor` and `reward_extra_info`."""
        raise NotImplementedError


class RewardManagerBase:
    """The new form: one call of a coroutine scores one response."""

    def __init__(
        self,
        config: Any,
        tokenizer: Any,
        compute_score: Any = None,
        reward_router_address: str | None = None,
        reward_model_tokenizer: Any = None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.compute_score = compute_score
        self.reward_router_address = reward_router_address
        self.reward_model_tokenizer = reward_model_tokenizer
        self.loop = asyncio.get_event_loop()

    async def run_single(self, data: DataProto) -> dict[str, Any]:
        """A dict with `reward_score` and `reward_extra_info`."""
        raise NotImplementedError


def register(name: str) -> Callable[[type], type]:
    def add(manager_class: type) -> type:
        _registered[name] = manager_class
        return manager_class

    return add


def manager_function(config: RewardConfig, resources: Resources, compute_score: Callable[..., Any]) -> Any:
    """Internal. The scoring process's loop must be the current one."""
    manager_class = _manager_class(config)
    if resources.policy_tokenizer is None:
        raise InputError(f"{KEY}: a manager class needs the tokenizer of actor_rollout_ref.model.path.")
    tokenizer = resources.policy_tokenizer.load()
    keywords = config.custom_reward_function.reward_kwargs
    given = {"tokenizer": tokenizer, "compute_score": partial(compute_score, **keywords) if keywords else compute_score}
    pad_id = tokenizer.pad_token_id or 0
    if hasattr(manager_class, "run_single"):
        return _for_each_response(_built(manager_class, given | _new_arguments(resources), {}), pad_id)
    given |= {"num_examine": 0, "reward_fn_key": "data_source"}
    manager = _built(manager_class, given, _reward_kwargs(config, resources))
    if not callable(manager):
        raise InputError(f"{KEY}: {manager_class.__name__} has neither run_single nor __call__.")
    return _for_a_batch(manager, pad_id)


def _manager_class(config: RewardConfig) -> type:
    manager = config.reward_manager
    path = manager.module.path or config.custom_reward_function.path
    key = f"{KEY}.module.path" if manager.module.path else "reward.custom_reward_function.path"
    assert path is not None
    name = manager.module.name if manager.name in BUILT_IN_MANAGERS and manager.module.name else manager.name
    if manager.source == "importlib":
        return load_object(path, name, key)
    load_module(path, key)
    if name not in _registered:
        raise InputError(
            f"{KEY}.name={name} is not among the classes that {path} registers ({', '.join(_registered) or 'none'}). "
            f"For a class's own name, set {KEY}.source=importlib. The built-in managers, which take no module.path, "
            f"are {', '.join(BUILT_IN_MANAGERS)}."
        )
    return _registered[name]


def _new_arguments(resources: Resources) -> dict[str, Any]:
    judge = resources.judge
    return {
        "config": OmegaConf.create(resources.settings),
        "reward_router_address": judge.address if judge else None,
        "reward_model_tokenizer": judge.load_tokenizer() if judge else None,
    }


def _reward_kwargs(config: RewardConfig, resources: Resources) -> dict[str, Any]:
    """Users' own keys in either spelling, and the overlong penalty's if it is on."""
    keywords = resources.settings.get("reward_model", {}).get("reward_kwargs", {}) | config.reward_kwargs.model_dump()
    if not config.reward_kwargs.overlong_buffer_cfg.enable:
        del keywords["overlong_buffer_cfg"], keywords["max_resp_len"]
    return {name: OmegaConf.create(value) if isinstance(value, dict) else value for name, value in keywords.items()}


def _built(manager_class: type, offered: dict[str, Any], required: dict[str, Any]) -> Any:
    """Of `offered`, the class gets what its constructor takes."""
    try:
        parameters = inspect.signature(manager_class).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        return manager_class(**offered | required)
    except Exception as error:
        raise InputError(f"{KEY}: the class cannot be built:\n{users_traceback(error)}") from None


def _for_each_response(manager: Any, pad_id: int) -> Callable[..., Any]:
    async def run_single(data_source: str, ground_truth: Any, extra_info: Any, _trajectory: Any) -> Any:
        attempt = Attempt("", data_source, "", ground_truth, extra_info, {TRAJECTORY: _trajectory})
        result = await manager.run_single(data_proto_of([attempt], pad_id))
        return {**(result.get("reward_extra_info") or {}), "score": result["reward_score"]}

    return run_single


def _for_a_batch(manager: Any, pad_id: int) -> Callable[..., Any]:
    keywords = {"return_dict": True} if "return_dict" in inspect.signature(manager).parameters else {}

    def call(data_sources: Any, solution_strs: Any, ground_truths: Any, extra_infos: Any, _trajectory: Any) -> Any:
        attempts = []
        for *fields, trajectory in zip(
            data_sources, solution_strs, ground_truths, extra_infos, _trajectory, strict=True
        ):
            attempts.append(Attempt("", *fields, row={TRAJECTORY: trajectory}))  # type: ignore[misc]
        result = manager(data_proto_of(attempts, pad_id), **keywords)
        if not isinstance(result, dict):
            result = {"reward_tensor": result}
        rewards = result["reward_tensor"]
        if rewards.count_nonzero(dim=-1).max() > 1:
            _warn_of_token_rewards()
        scores = [{"score": score} for score in rewards.sum(dim=-1).tolist()]
        for name, values in (result.get("reward_extra_info") or {}).items():
            if len(values) != len(scores):
                raise ValueError(f"reward_extra_info has {len(values)} values of {name!r} for {len(scores)} responses")
            for extras, value in zip(scores, values, strict=True):
                extras.setdefault(name, value)
        return scores

    return call


@cache
def _warn_of_token_rewards() -> None:
    log.warning("The reward manager rewards several tokens of a response. Their sum goes to its last token.")
