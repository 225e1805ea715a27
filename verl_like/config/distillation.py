"""Settings of on-policy distillation."""

from typing import Any, Literal

from pydantic import ConfigDict

from verl_like.config.model import LogProbConfig, ShardingConfig
from verl_like.config.section import Count, Names, NonNegative, Positive, Section, Whole

STOCK_TEACHER = "teacher_model"
Estimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]
Divergence = Literal["forward_kl_topk", "forward_kl", "reverse_kl"]


class TeacherConfig(Section):
    model_config = ConfigDict(extra="forbid")

    model_path: str | None = None
    """A Hugging Face folder or hub id. Unset: the actor itself, which needs `prompt_key`."""
    key: Names = ()
    """The values in the column `teacher_key` whose rows it teaches. A lone teacher needs none."""
    prompt_key: str | None = None
    """Column of a privileged prompt, which the teacher reads in place of the student's."""
    trust_remote_code: bool | None = None
    """Run code that comes with its checkpoint. Unset: as for the actor."""
    override_config: dict[str, Any] = {}
    """Entries that replace those of its `config.json`."""
    num_replicas: Whole | None = None
    inference: dict[str, Any] = {}


class DistillationLossConfig(Section):
    loss_mode: Estimator | Divergence = "k3"
    """An estimator of the KL on the sampled token; or the KL over the teacher's top k, or the whole vocabulary."""
    topk: Count | None = None
    """`forward_kl_topk`: how many of the teacher's likeliest tokens count. Unset: 32."""
    use_task_rewards: bool = True
    """Add the loss to the actor's usual one. False: train on it alone."""
    distillation_loss_coef: NonNegative = 1.0
    """Its weight beside the usual loss."""
    log_prob_min_clamp: float | None = None
    """`forward_kl_topk`: a floor on the log-probs of both models."""
    loss_max_clamp: Positive | None = None
    """Each token's loss is kept within plus and minus this."""
    use_policy_gradient: bool = False
    """Take each token's loss as its negative advantage in PPO's loss. False: differentiate the loss itself."""
    policy_loss_mode: Literal["vanilla"] = "vanilla"
    """That PPO loss."""
    clip_ratio: NonNegative = 0.2
    """Its ratio is kept within 1 plus or minus this."""
    clip_ratio_low: NonNegative | None = None
    """Replaces `clip_ratio` below 1."""
    clip_ratio_high: NonNegative | None = None
    """Replaces `clip_ratio` above 1."""

    @property
    def reads_logits(self) -> bool:
        """Whether it needs more of the teacher than the sampled token's log-prob."""
        return self.loss_mode in ("forward_kl_topk", "forward_kl", "reverse_kl")


class DistillationConfig(LogProbConfig):
    enabled: bool = False
    """Train the actor towards a teacher, on the actor's own responses."""
    teacher_models: dict[str, TeacherConfig] = {}
    """`NAME.model_path`, `.key`, `.prompt_key`, `.trust_remote_code` and `.override_config` of each teacher; see
    [Distillation](distillation.md#teachers). `NAME.num_replicas` and `NAME.inference.*` have no effect."""
    teacher_key: str = "data_source"
    """The column whose value chooses a row's teacher."""
    distillation_loss: DistillationLossConfig = DistillationLossConfig()
    fsdp_config: ShardingConfig = ShardingConfig()

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """Beside others, verl's stock entry counts only if it names a teacher."""
        teachers = dict(self.teacher_models)
        stock = teachers.get(STOCK_TEACHER)
        if stock and len(teachers) > 1 and not (stock.model_path or stock.prompt_key):
            del teachers[STOCK_TEACHER]
        return teachers


def teacher_role(name: str, teacher: TeacherConfig) -> str:
    """Who holds the teacher's weights, in the plan and on the ranks."""
    if not teacher.model_path:
        return "actor"
    return "teacher" if name == STOCK_TEACHER else f"teacher {name}"
