"""Settings of the reward: functions, managers, the overlong penalty and a reward model."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.reward_services import JudgeConfig, JudgeEngineConfig, SandboxConfig
from verl_like.config.roles import ShardingConfig
from verl_like.config.section import Count, Names, NonNegative, Positive, Section, Whole

RewardPolicy = Literal["stop", "skip", "zero"]
BATCH_SECONDS = 3600.0
BUILT_IN_MANAGERS = ("naive", "dapo", "gdpo", "remote", "rate_limited", "prime", "batch")
PATIENCE_SHARE = 0.9


class RewardFunctionConfig(Section):
    path: str | None = None
    """A Python file, or `pkg://a.module`. Unset: the built-in scorer of each row's data source."""
    name: Annotated[Names, Field(min_length=1)] = ("compute_score",)
    """The function in it, or a list of functions whose scores are added."""
    weights: tuple[float, ...] | None = None
    """Their weights. Unset: 1 each."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for them."""


class ManagerModuleConfig(Section):
    path: str | None = None
    """The Python file, or `pkg://a.module`, with a manager class of your own. Unset: the reward function's."""
    name: str | None = None
    """The class in it, if `reward_manager.name` is left at a built-in name."""


class RewardManagerConfig(Section):
    name: str = "naive"
    """Your own class; `naive`, `dapo`, `gdpo`, `remote` or `rate_limited`; `prime` (by position); `batch` (lists)."""
    source: Literal["register", "importlib"] = "register"
    """Whether `name` is the one that a class was registered under, or the class's own."""
    module: ManagerModuleConfig = ManagerModuleConfig()

    @property
    def is_users(self) -> bool:
        return self.name not in BUILT_IN_MANAGERS or self.source == "importlib" or bool(self.module.path)


class OverlongConfig(Section):
    enable: bool = False
    """DAPO's penalty on responses that come close to `max_resp_len`."""
    len: Count = 4096
    """Tokens over which it grows."""
    penalty_factor: NonNegative = 1.0
    """Its size at `max_resp_len`."""
    log: bool = False
    """Record `overlong_reward` and `overlong` for each response."""


class ShapingConfig(Section):
    overlong_buffer_cfg: OverlongConfig = OverlongConfig()
    max_resp_len: Count | None = None
    """Where the penalty is full. Unset: `data.max_response_length`."""


class RewardModelConfig(Section):
    enable: bool = False
    """Train on a classifier's score, or serve a generative model to the reward function as its judge."""
    model_path: str | None = None
    """A Hugging Face folder or hub id of a sequence classifier with one label, or of a generative model."""
    input_tokenizer: str | None = "actor"
    """Null gives it the actor's token ids. Otherwise the chat is rendered again, in its own template."""
    trust_remote_code: bool = False
    """Run model and tokenizer code that comes with it."""
    max_length: Count | None = None
    """Longer chats lose their start. Unset: the model's positions."""
    use_dynamic_bsz: bool | None = None
    """True overrides `micro_batch_size*`."""
    forward_max_token_len_per_gpu: Count | None = None
    """Tokens per device in one pass. Unset: the planner decides."""
    micro_batch_size_per_gpu: Count | None = None
    """Most responses in one pass."""
    micro_batch_size: Count | None = None
    """The same, summed over the data-parallel ranks."""
    ulysses_sequence_parallel_size: Count = 1
    """Devices that share each micro-batch."""
    fsdp_config: ShardingConfig = ShardingConfig()
    enable_resource_pool: bool = False
    """Give a judge devices of its own. Otherwise it takes turns with the policy."""
    nnodes: Whole = 0
    """Nodes of that pool."""
    n_gpus_per_node: Count | None = None
    """Ranks on each of them. Unset: as many as the trainer has."""
    rollout: JudgeEngineConfig = JudgeEngineConfig()


class RewardConfig(Section):
    custom_reward_function: RewardFunctionConfig = RewardFunctionConfig()
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: ShapingConfig = ShapingConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    judge: JudgeConfig = JudgeConfig()
    sandbox_fusion: SandboxConfig = SandboxConfig()
    skip_special_tokens: bool = True
    """False leaves special tokens in the text that is scored, apart from the final stop token."""
    score_observations: bool = True
    """False leaves the replies of tools and users out of the text that is scored."""
    score_prompt: bool = False
    """True puts the prompt, with its special tokens, before the response in `solution_str`, as verl 0.1's forks do."""
    num_workers: Count | None = None
    """Scoring processes. Unset: half the cores, at most 8."""
    max_concurrent: Count | None = None
    """Calls at once, over all processes. Unset: 1 under `rate_limited`, or `judge.max_concurrent` with `judge.url`."""
    max_rpm: Positive | None = None
    """Calls that may start in a minute."""
    max_tpm: Positive | None = None
    """Tokens in a minute, where each call counts as `estimated_tokens_per_request`."""
    estimated_tokens_per_request: Count = 2000
    """What one call counts towards `max_tpm`."""
    timeout: Positive = 300.0
    """Seconds for one response, without the time spent queueing. The process is then killed and replaced."""
    batch_timeout: Positive | None = None
    """The same for one call of a batch or TRL-style function. Unset: an hour, or `timeout` if that is longer."""
    on_timeout: RewardPolicy = "skip"
    """`stop` the run, `skip` the response (out of baseline and loss), or score it `zero` (the default of `prime`)."""
    on_error: RewardPolicy = "stop"
    """The same, when the function raises or its process dies."""
    on_invalid: RewardPolicy = "stop"
    """The same, when it returns None, NaN or infinity."""
    on_outage: Literal["stop", "skip"] = "skip"
    """The same, when a judge or a sandbox gives no usable answer. That is never a score."""

    @property
    def batch_seconds(self) -> float:
        return self.batch_timeout or max(BATCH_SECONDS, self.timeout)

    @property
    def calls_at_once(self) -> int | None:
        """A call that waited at the judge's router would use up its time there."""
        if self.max_concurrent:
            return self.max_concurrent
        if self.reward_manager.name == "rate_limited":
            return 1
        return self.judge.max_concurrent if self.judge.url else None

    @property
    def seconds_between_calls(self) -> float:
        for_requests = 60 / self.max_rpm if self.max_rpm else 0.0
        for_tokens = 60 * self.estimated_tokens_per_request / self.max_tpm if self.max_tpm else 0.0
        return max(for_requests, for_tokens)

    @property
    def patience(self) -> float:
        """Seconds to wait for a server. Less than `timeout`, so that an outage is known as one."""
        return PATIENCE_SHARE * self.timeout

    @property
    def has_users_code(self) -> bool:
        return bool(self.custom_reward_function.path) or self.reward_manager.is_users

    def problems(self) -> Iterator[str]:
        """Internal. The rules that tie these settings together."""
        manager = self.reward_manager
        function = self.custom_reward_function
        model = self.reward_model
        if manager.name == "batch" and not self.has_users_code:
            yield "reward.reward_manager.name=batch needs reward.custom_reward_function.path."
        if manager.is_users and not (manager.module.path or function.path):
            yield (
                f"reward.reward_manager.name={manager.name} with source={manager.source} needs "
                f"reward.reward_manager.module.path. The built-in managers are {', '.join(BUILT_IN_MANAGERS)}."
            )
        if manager.is_users and (len(function.name) > 1 or function.weights):
            yield "A reward manager class takes one reward.custom_reward_function.name, and no weights."
        if model.enable and not model.model_path:
            yield "reward.reward_model.enable=true needs reward.reward_model.model_path."
        if model.enable and self.judge.url:
            yield "Set only one of reward.judge.url and reward.reward_model.enable."
        for name in ("model", "api_key", "tokenizer_path"):
            if getattr(self.judge, name) and not self.judge.url:
                yield f"reward.judge.{name} needs reward.judge.url."
