"""Settings of the models: actor, reference, critic and rollout engine."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.agents import AgentConfig, MultiTurnConfig
from verl_like.config.section import (
    Count,
    Dtype,
    Fraction,
    InFile,
    Listed,
    NonNegative,
    Positive,
    Section,
    Share,
    Whole,
)

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlType = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]
Contents = Annotated[tuple[Literal["model", "optimizer", "extra", "hf_model"], ...], Listed]
Beta = Annotated[float, Field(ge=0, lt=1)]
LossMode = Literal[
    "vanilla", "gspo", "geo_mean", "cispo", "sapo", "gpg", "dro", "clip_cov", "kl_cov", "dppo_tv", "dppo_kl"
]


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


class OptimConfig(Section):
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    weight_decay: NonNegative = 0.01
    """Decay of every trained parameter."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    clip_grad: Positive = 1.0
    """Limit on the global L2 norm of a mini-batch's gradient."""
    lr_warmup_steps: int | None = -1
    """Training steps of linear warm-up. Negative: use the ratio."""
    lr_warmup_steps_ratio: Fraction = 0.0
    """Warm-up as a share of all training steps."""
    zero_indexed_step: bool = True
    """Count the schedule from 0, so that step 1 of a warm-up has a learning rate of 0."""
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    """What follows the warm-up. The schedule moves once per training step."""
    min_lr_ratio: Fraction | None = 0.0
    """Floor of the cosine, as a share of `lr`."""
    num_cycles: Positive = 0.5
    """Cosine periods after the warm-up."""


class CriticOptimConfig(OptimConfig):
    lr: NonNegative = 1e-5
    """AdamW's learning rate."""


class ShardingConfig(Section):
    param_offload: bool | None = None
    """Keep the weights in host memory while another role works. Unset: the planner decides."""
    offload_policy: bool = False
    """Keep weights, gradients and optimizer in host memory even while computing."""
    fsdp_size: Annotated[int, Field(ge=-1)] = -1
    """Ranks that share one copy of the model; -1 is all."""
    reshard_after_forward: bool | None = None
    """False keeps gathered weights until the end of a mini-batch and reduces gradients once. Unset: planned."""


class FsdpConfig(ShardingConfig):
    optimizer_offload: bool | None = None
    """Keep the optimizer state in host memory while another role works. Unset: the planner decides."""
    model_dtype: Dtype = "float32"
    """Type of the master weights and optimizer state. bfloat16 loses small updates, and warns."""
    dtype: Dtype | None = None
    """Type to compute in. Unset: bfloat16, or float32 on a CPU without bfloat16 instructions."""


class CheckpointConfig(Section):
    save_contents: Contents = ("model", "optimizer", "extra")
    """What a checkpoint holds. `hf_model` adds a folder that transformers and vLLM load."""
    load_contents: Contents | None = None
    """What a resume reads. Unset: model and optimizer, as far as they are in `save_contents`."""


class LearnerConfig(Section):
    """What the actor and the critic have in common."""

    ppo_mini_batch_size: Count | None = None
    """Prompts per optimizer update, over all devices. Unset: 256 or the whole batch if smaller; critic: the actor's."""
    ppo_epochs: Count | None = None
    """Passes over a step's samples. Unset: 1; critic: the actor's."""
    shuffle: bool = False
    """Deal the groups into new mini-batches in each pass."""
    loss_agg_mode: Aggregation | None = None
    """How token losses are averaged over the whole mini-batch. Unset: token-mean; critic: the actor's."""
    loss_scale_factor: Positive | None = None
    """Divisor of `seq-mean-token-sum-norm`. Unset: `data.max_response_length`."""
    use_dynamic_bsz: bool | None = None
    """True forms micro-batches by tokens alone and overrides `ppo_micro_batch_size*`. Critic: the actor's."""
    ppo_max_token_len_per_gpu: Count | None = None
    """Tokens per device in one training micro-batch. Unset: the planner decides."""
    ppo_micro_batch_size_per_gpu: Count | None = None
    """Most responses in one training micro-batch. Need not divide anything."""
    ppo_micro_batch_size: Count | None = None
    """The same, summed over the data-parallel ranks."""
    ulysses_sequence_parallel_size: Count = 1
    """Devices that share each micro-batch."""
    checkpoint: CheckpointConfig = CheckpointConfig()


class PolicyLossConfig(Section):
    loss_mode: LossMode | InFile = "vanilla"
    """The policy loss. Your own is `FILE.py:FUNCTION`."""
    clip_cov_ratio: Fraction = 0.0002
    """`clip_cov`: share of a mini-batch's tokens that lose their gradient."""
    clip_cov_lb: float = 1.0
    """They are drawn among those whose covariance of advantage and log-prob is above this."""
    clip_cov_ub: float = 5.0
    """And below this."""
    kl_cov_ratio: Fraction = 0.0002
    """`kl_cov`: share of a mini-batch's tokens, those of the highest covariance, that are penalised."""
    ppo_kl_coef: NonNegative = 0.1
    """Weight of that penalty."""
    dro_beta: Positive | None = None
    """`dro`: weight of half the squared log-ratio."""


class ActorConfig(LearnerConfig):
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    clip_ratio: NonNegative = 0.2
    """The ratio is kept within 1 plus or minus this."""
    clip_ratio_low: NonNegative | None = None
    """Replaces `clip_ratio` below 1."""
    clip_ratio_high: NonNegative | None = None
    """Replaces `clip_ratio` above 1."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    """Dual clip: the most that the ratio counts where the advantage is negative."""
    tau_pos: Positive = 1.0
    """`sapo`: the gate's temperature where the advantage is positive."""
    tau_neg: Positive = 1.05
    """The same elsewhere."""
    calculate_sum_pi_squared: bool = False
    """Give the estimator the column `sum_pi_squared`. The optimal token baselines turn this on."""
    freeze_vision_tower: bool = False
    """Do not train the image encoder, in the actor or the critic."""
    entropy_coeff: float = 0.0
    """Weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add the KL from the reference to the loss."""
    kl_loss_coef: NonNegative = 0.001
    """Its weight."""
    kl_loss_type: KlType = "low_var_kl"
    """Its estimator. A `+` keeps the value and takes the gradient of `k2`."""
    use_torch_compile: bool | None = None
    """Compile the blocks and heads of every model. Unset: on a GPU."""
    optim: OptimConfig = OptimConfig()
    fsdp_config: FsdpConfig = FsdpConfig()


class CriticConfig(LearnerConfig):
    enable: bool | None = None
    """Train a critic. Unset: when the estimator is `gae`."""
    cliprange_value: NonNegative = 0.5
    """How far a value may move from its old one before the loss is clipped."""
    forward_max_token_len_per_gpu: Count | None = None
    """Tokens per device when computing values. Unset: the planner decides."""
    forward_micro_batch_size_per_gpu: Count | None = None
    """Most responses at once when computing values."""
    model: ModelConfig = ModelConfig()
    optim: CriticOptimConfig = CriticOptimConfig()
    fsdp: FsdpConfig = FsdpConfig()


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


class ReferenceConfig(LogProbConfig):
    ulysses_sequence_parallel_size: Count | None = None
    """Devices that share each micro-batch. Unset: the actor's."""
    fsdp_config: ShardingConfig = ShardingConfig()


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


class ValidationSamplingConfig(SamplingConfig):
    do_sample: bool | None = None  # type: ignore[assignment]
    """False decodes greedily. Unset: the temperature decides."""
    temperature: NonNegative | None = None  # type: ignore[assignment]
    """Unset: 1 with `do_sample=true`, otherwise 0."""


class EngineKwargs(Section):
    vllm: dict[str, Any] = {}
    """Further arguments of `vllm.LLM`."""


class RolloutConfig(SamplingConfig, LogProbConfig):
    name: Literal["auto", "native", "hf", "vllm", "sglang"] = "auto"
    """The engine. `hf` is `native`. `auto` picks one and says why, and so does `sglang`."""
    quantization: Literal["fp8", "int8"] | None = None
    """Generate with 8-bit weights and activations, on vLLM."""
    over_sample_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Abort this share of a step's responses, the last to end. Results then depend on timing."""
    seed: Whole = 42
    """With the step, the row and the sample's number, this fixes every draw of the native engine."""
    ignore_eos: bool = False
    """Generate to the length limit."""
    dtype: Dtype | None = None
    """Type of the engine's weights. Unset: the one that the actor computes in."""
    calculate_log_probs: bool = False
    """Compare engine and trainer log-probs on every response, not on a sample."""
    max_log_prob_gap: Positive = 0.2
    """Raise an alarm when engine and trainer log-probs differ by more than this on average."""
    nnodes: Whole = 0
    """Nodes of the pool that generates, with `separate_async`."""
    n_gpus_per_node: Count | None = None
    """Ranks on each of them. Unset: as many as the trainer has."""
    tensor_model_parallel_size: Count = 1
    """Devices per vLLM engine."""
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
    """Let vLLM split long prompts over engine steps."""
    enable_prefix_caching: bool = True
    """Let vLLM share a prompt's cache within its group."""
    cudagraph_capture_sizes: tuple[Count, ...] | None = None
    """Batch sizes that get a CUDA graph. Unset: a ladder up to `max_num_seqs`."""
    val_kwargs: ValidationSamplingConfig = ValidationSamplingConfig()
    engine_kwargs: EngineKwargs = EngineKwargs()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    agent: AgentConfig = AgentConfig()

    @property
    def runs_agents(self) -> bool:
        return self.multi_turn.on or bool(self.agent.agent_loop_config_path)


class ActorRolloutRefConfig(Section):
    model: PolicyModelConfig = PolicyModelConfig()
    actor: ActorConfig = ActorConfig()
    ref: ReferenceConfig = ReferenceConfig()
    rollout: RolloutConfig = RolloutConfig()
