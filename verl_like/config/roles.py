"""Settings of the actor, the critic and the reference."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

# Every section of a role can be imported from here.
from verl_like.config.model import FsdpConfig, LogProbConfig, ModelConfig, PolicyModelConfig, ShardingConfig
from verl_like.config.rollout import EngineKwargs as EngineKwargs
from verl_like.config.rollout import RolloutConfig
from verl_like.config.rollout import SamplingConfig as SamplingConfig
from verl_like.config.rollout import ValidationSamplingConfig as ValidationSamplingConfig
from verl_like.config.section import Count, Fraction, InFile, Listed, NonNegative, Positive, Section

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlType = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]
Contents = Annotated[tuple[Literal["model", "optimizer", "extra", "hf_model"], ...], Listed]
Beta = Annotated[float, Field(ge=0, lt=1)]
LossMode = Literal[
    "vanilla", "gspo", "geo_mean", "cispo", "sapo", "gpg", "dro", "clip_cov", "kl_cov", "dppo_tv", "dppo_kl"
]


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
    lr_warmup_init: NonNegative = 0.0
    """The learning rate from which the warm-up rises."""
    zero_indexed_step: bool = True
    """Count the schedule from 0, so that step 1 of a warm-up has a learning rate of 0."""
    lr_scheduler_type: Literal["constant", "cosine", "linear", "inverse_square_root"] = "constant"
    """What follows the warm-up. The schedule moves once per training step."""
    min_lr_ratio: Fraction | None = 0.0
    """Floor of the decay, as a share of `lr`."""
    min_lr: NonNegative | None = None
    """The floor as a learning rate, in place of the ratio."""
    lr_decay_steps: Count | None = None
    """Training steps until the floor is reached, with those of the warm-up. Unset: all steps."""
    num_cycles: Positive = 0.5
    """Cosine periods after the warm-up."""

    @field_validator("min_lr", "lr_warmup_init")
    @classmethod
    def _is_below_lr(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value and value > info.data.get("lr", value):
            raise ValueError(f"it should be at most lr={info.data['lr']}")
        return value


class CriticOptimConfig(OptimConfig):
    lr: NonNegative = 1e-5
    """AdamW's learning rate."""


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


class RouterReplayConfig(Section):
    mode: Literal["disabled", "R2", "R3", "measure"] = "disabled"
    """Whose choice of experts the update uses. `R3`: the engine's. `R2`: that of the pass for the old log-probs.
    `measure` only compares the engine's with the trainer's."""


class ActorConfig(LearnerConfig):
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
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


class ReferenceConfig(LogProbConfig):
    ulysses_sequence_parallel_size: Count | None = None
    """Devices that share each micro-batch. Unset: the actor's."""
    fsdp_config: ShardingConfig = ShardingConfig()


class ActorRolloutRefConfig(Section):
    model: PolicyModelConfig = PolicyModelConfig()
    actor: ActorConfig = ActorConfig()
    ref: ReferenceConfig = ReferenceConfig()
    rollout: RolloutConfig = RolloutConfig()
    fit_layout: bool = False
    """Lower a Ulysses size that a model cannot take, and do not refuse it. Megatron's keys turn this on."""
