"""Settings of generation: how tokens are drawn, and the engine that draws them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.agents import AgentConfig, MultiTurnConfig
from verl_like.config.model import LogProbConfig
from verl_like.config.section import Count, Dtype, Fraction, Listed, NonNegative, Positive, Section, Share, Whole

Penalty = Annotated[float, Field(ge=1)]
StopStrings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed]
TokenIds = Annotated[tuple[Whole, ...], Listed]


class SamplingConfig(Section):
    n: Count = 1
    """Responses per prompt."""
    do_sample: bool = True
    """False decodes greedily."""
    temperature: NonNegative = 1.0
    """Divides the logits, in the engine and in the trainer. 0 decodes greedily."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Sample among the k likeliest tokens; -1 or 0 is all."""
    top_p: Share = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: Fraction = 0.0
    """Sample among the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: Penalty = 1.0
    """Above 1, tokens that the prompt or the response already has become less likely."""
    stop: StopStrings = ()
    """A response ends with the token that completes one of these strings, and keeps that token."""
    stop_token_ids: TokenIds = ()
    """A response ends on these ids, as well as on the model's own stop ids."""


class ValidationSamplingConfig(SamplingConfig):
    do_sample: bool | None = None  # type: ignore[assignment]
    """False decodes greedily. Unset: the temperature decides."""
    temperature: NonNegative | None = None  # type: ignore[assignment]
    """Unset: 1 with `do_sample=true`, otherwise 0."""
    min_p: Fraction | None = None  # type: ignore[assignment]
    """Unset: as in training."""
    repetition_penalty: Penalty | None = None  # type: ignore[assignment]
    """Unset: as in training."""
    stop: StopStrings | None = None  # type: ignore[assignment]
    """Unset: as in training."""
    stop_token_ids: TokenIds | None = None  # type: ignore[assignment]
    """Unset: as in training."""


class EngineKwargs(Section):
    vllm: dict[str, Any] = {}
    """Further arguments of `vllm.LLM`."""
    sglang: dict[str, Any] = {}
    """Further arguments of SGLang's server, by their names in `ServerArgs`."""

    @property
    def given_to_sglang(self) -> dict[str, Any]:
        """verl's scripts write null for an argument that they leave alone."""
        return {name: value for name, value in self.sglang.items() if value is not None}


class RolloutConfig(SamplingConfig, LogProbConfig):
    name: Literal["auto", "native", "hf", "vllm", "sglang"] = "auto"
    """The engine. `hf` is `native`. `auto` picks one and says why, and so does `sglang` where SGLang is missing."""
    sglang_python: str | None = None
    """The Python that runs SGLang's server, at the same path on every node. Unset: the trainer's own."""
    quantization: Literal["fp8", "int8"] | None = None
    """Generate with 8-bit weights and activations, on vLLM."""
    over_sample_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Abort this share of a step's responses, the last to end. Results then depend on timing."""
    seed: Whole = 42
    """With the step, the row and the sample's number, this fixes every draw of the native engine."""
    ignore_eos: bool = False
    """Do not end a response on the model's own stop ids."""
    dtype: Dtype | None = None
    """Type of the engine's weights. Unset: the one that the actor computes in."""
    calculate_log_probs: bool = False
    """Compare engine and trainer log-probs on every response, not on a sample."""
    keep_sampling_mask: bool = False
    """With `top_k`, `top_p` or `min_p`, the trainer renormalises over the tokens that the engine kept."""
    enable_rollout_routing_replay: bool | None = None
    """The engine reports the experts that it chose. Unset: with `actor.router_replay.mode=R3`."""
    max_log_prob_gap: Positive = 0.2
    """Raise an alarm when engine and trainer log-probs differ by more than this on average."""
    nnodes: Whole = 0
    """Nodes of the pool that generates, with `separate_async`."""
    n_gpus_per_node: Count | None = None
    """Ranks on each of them. Unset: as many as the trainer has."""
    tensor_model_parallel_size: Count = 1
    """Devices per engine of vLLM or SGLang."""
    gpu_memory_utilization: Share | None = None
    """Share of a GPU that the engine's weights and cache may take. Unset: the planner decides."""
    free_cache_engine: bool | None = None
    """Release the engine's memory during training. Unset: the planner decides."""
    max_num_seqs: Count | None = None
    """Responses that one engine generates at once. Unset: the planner decides."""
    max_num_batched_tokens: Count | None = None
    """Prompt tokens per engine step. Unset: the planner decides."""
    max_model_len: Count | None = None
    """Longest prompt plus response. Unset: the sum of the two limits under `data`."""
    enforce_eager: bool = False
    """Decode without compilation and CUDA graphs."""
    enable_chunked_prefill: bool = True
    """Let vLLM or SGLang split long prompts over engine steps."""
    enable_prefix_caching: bool = True
    """Let vLLM or SGLang share a prompt's cache within its group."""
    cudagraph_capture_sizes: tuple[Count, ...] | None = None
    """Batch sizes that get a CUDA graph. Unset: a ladder up to `max_num_seqs`."""
    val_kwargs: ValidationSamplingConfig = ValidationSamplingConfig()
    engine_kwargs: EngineKwargs = EngineKwargs()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    agent: AgentConfig = AgentConfig()

    @property
    def runs_agents(self) -> bool:
        return self.multi_turn.on or self.agent.has_own_loops

    @property
    def greedy(self) -> SamplingConfig:
        """One greedy response per prompt, which ends where those of training do."""
        return self.model_copy(update={"n": 1, "do_sample": False, "enable_rollout_routing_replay": False})
