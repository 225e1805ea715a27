"""Settings that any model has: where it comes from, how it is sharded, and how a pass without gradients is batched."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.section import Count, Dtype, Positive, Section, Whole


class ModelConfig(Section):
    path: str | None = None
    """A Hugging Face folder or hub id. The critic's defaults to the actor's."""
    trust_remote_code: bool = False
    """Run model and tokenizer code that comes with the checkpoint."""
    override_config: dict[str, Any] = {}
    """Entries that replace those of the model's `config.json`."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute every layer in the backward pass, or none. Unset: as few as memory allows."""
    enable_activation_offload: bool = False
    """Recompute every layer, and keep the layers' inputs in host memory."""
    router_dtype: Literal["fp32", "float32"] | None = None
    """`fp32` computes the routers of a mixture of experts in float32. Unset: as the model's own code does."""
    lora_rank: Whole = 0
    """Above 0, train only a LoRA adapter of this rank."""
    lora_alpha: Positive = 16
    """The adapter is scaled by this over its rank."""
    target_modules: str | tuple[str, ...] = "all-linear"
    """Linear layers that get an adapter: `all-linear`, a list of name endings, or a regular expression."""
    exclude_modules: str | tuple[str, ...] | None = None
    """Those among them that get none."""
    lora_adapter_path: str | None = None
    """A PEFT adapter to go on from. Its rank, alpha and layers replace the keys above."""


class PolicyModelConfig(ModelConfig):
    custom_chat_template: str | None = None
    """A Jinja template that replaces the tokenizer's."""


class ShardingConfig(Section):
    param_offload: bool | None = None
    """Keep the weights in host memory while another role works. Unset: the planner decides."""
    offload_policy: bool = False
    """Keep weights, gradients and optimizer in host memory even while computing."""
    fsdp_size: Annotated[int, Field(ge=-1)] = -1
    """Ranks that share one copy of the model; -1 is all."""
    expert_parallel_size: Count | None = None
    """Adjacent ranks that divide a mixture's experts among them, and send each other tokens. Unset: planned."""
    reshard_after_forward: bool | None = None
    """False keeps gathered weights until the end of a mini-batch and reduces gradients once. Unset: planned."""


class FsdpConfig(ShardingConfig):
    optimizer_offload: bool | None = None
    """Keep the optimizer state in host memory while another role works. Unset: the planner decides."""
    model_dtype: Dtype = "float32"
    """Type of the master weights and optimizer state. bfloat16 loses small updates, and warns."""
    dtype: Dtype | None = None
    """Type to compute in. Unset: bfloat16, or float32 on a CPU without bfloat16 instructions."""


class LogProbConfig(Section):
    """Batching of a pass without gradients: the reference's under `ref`, the actor's under `rollout`."""

    log_prob_use_dynamic_bsz: bool | None = None
    """True overrides `log_prob_micro_batch_size*`. Unset: the actor's `use_dynamic_bsz`."""
    log_prob_max_token_len_per_gpu: Count | None = None
    """Tokens per device when computing log-probs. Unset: the planner decides."""
    log_prob_micro_batch_size_per_gpu: Count | None = None
    """Most responses at once when computing log-probs."""
    log_prob_micro_batch_size: Count | None = None
    """The same, summed over the data-parallel ranks."""
