"""Settings of the reward: functions, the overlong penalty and a reward model."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.roles import ShardingConfig
from verl_like.config.section import Count, Names, NonNegative, Positive, Section

RewardPolicy = Literal["stop", "skip", "zero"]
BATCH_SECONDS = 3600.0


class RewardFunctionConfig(Section):
    path: str | None = None
    """A Python file, or `pkg://a.module`. Unset: the built-in scorer of each row's data source."""
    name: Annotated[Names, Field(min_length=1)] = ("compute_score",)
    """The function in it, or a list of functions whose scores are added."""
    weights: tuple[float, ...] | None = None
    """Their weights. Unset: 1 each."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for them."""


class RewardManagerConfig(Section):
    name: Literal["naive", "dapo", "gdpo", "prime", "batch"] = "naive"
    """The first three call once per response. `prime` does so by position; `batch` calls once per batch, with lists."""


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
    """Train on a classifier's score, read at the last token. Validation keeps a reward function if there is one."""
    model_path: str | None = None
    """A Hugging Face folder or hub id of a sequence classifier with one label."""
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


class RewardConfig(Section):
    custom_reward_function: RewardFunctionConfig = RewardFunctionConfig()
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: ShapingConfig = ShapingConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    skip_special_tokens: bool = True
    """False leaves special tokens in the text that is scored, apart from the final stop token."""
    score_observations: bool = True
    """False leaves the replies of tools and users out of the text that is scored."""
    score_prompt: bool = False
    """True puts the prompt, with its special tokens, before the response in `solution_str`, as verl 0.1's forks do."""
    num_workers: Count | None = None
    """Scoring processes. Unset: half the cores, at most 8."""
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

    @property
    def batch_seconds(self) -> float:
        return self.batch_timeout or max(BATCH_SECONDS, self.timeout)
