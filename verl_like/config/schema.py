"""The root of the settings, and the sections that belong to no single model."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from verl_like.config.algorithm import AlgorithmConfig
from verl_like.config.data import DataConfig
from verl_like.config.distillation import DistillationConfig
from verl_like.config.reward import RewardConfig
from verl_like.config.roles import ActorConfig, ActorRolloutRefConfig, CriticConfig, FsdpConfig, RolloutConfig
from verl_like.config.secrets import Secrets
from verl_like.config.section import Count, Listed, Section
from verl_like.config.trainer import TrainerConfig


class ProfilerConfig(Section):
    steps: Annotated[tuple[Count, ...], Listed] = ()
    """Steps for which each rank writes a torch profiler trace."""
    save_path: str = "outputs/profile"
    """Folder of the traces."""


class RayConfig(Section):
    ray_init: dict[str, Any] = {}
    """Arguments of `ray.init`, such as `address` and `runtime_env.env_vars.NAME`."""


class Config(Section):
    """All settings of a run. Build it with `load_config`, which also fills the values that follow from others."""

    data: DataConfig = DataConfig()
    actor_rollout_ref: ActorRolloutRefConfig = ActorRolloutRefConfig()
    critic: CriticConfig = CriticConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reward: RewardConfig = RewardConfig()
    distillation: DistillationConfig = DistillationConfig()
    trainer: TrainerConfig = TrainerConfig()
    global_profiler: ProfilerConfig = ProfilerConfig()
    ray_kwargs: RayConfig = RayConfig()
    _variables: frozenset[str] = frozenset()

    @property
    def actor(self) -> ActorConfig:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> RolloutConfig:
        return self.actor_rollout_ref.rollout

    def learner(self, role: str) -> ActorConfig | CriticConfig:
        return self.critic if role == "critic" else self.actor

    def learner_key(self, role: str) -> str:
        return "critic" if role == "critic" else "actor_rollout_ref.actor"

    def fsdp(self, role: str) -> FsdpConfig:
        return self.critic.fsdp if role == "critic" else self.actor.fsdp_config

    def note_variables(self, names: Iterable[str]) -> None:
        """Internal. The environment variables that `${oc.env:...}` has read into these settings."""
        self._variables = frozenset(names)

    def secrets(self) -> Secrets:
        """Internal. What a variable gives to one of the trainer's own settings, such as a path, is no secret."""
        public_text = "\n".join(_declared_values(self))
        return Secrets.of(self.model_dump(mode="json"), self._variables, public_text)

    def recorded(self) -> dict[str, Any]:
        """As JSON and without secrets, for files and trackers."""
        return self.secrets().hidden_in_setting("", self.model_dump(mode="json"))

    @property
    def distils(self) -> bool:
        return self.distillation.enabled and not self.trainer.val_only

    @property
    def learns_from_rewards(self) -> bool:
        """False if the run only validates, or only distils."""
        if self.trainer.val_only:
            return False
        return not self.distillation.enabled or self.distillation.distillation_loss.use_task_rewards

    @property
    def uses_critic(self) -> bool:
        if not self.learns_from_rewards:
            return False
        if self.critic.enable is None:
            return self.algorithm.adv_estimator == "gae"
        return self.critic.enable

    @property
    def uses_reference(self) -> bool:
        return (self.actor.use_kl_loss or self.algorithm.use_kl_in_reward) and self.learns_from_rewards

    @property
    def needs_reference_model(self) -> bool:
        """With a fresh adapter, the reference is the actor with the adapter off."""
        model = self.actor_rollout_ref.model
        has_fresh_adapter = model.lora_rank and not model.lora_adapter_path
        return self.uses_reference and not has_fresh_adapter

    @property
    def prompts_per_round(self) -> int:
        if self.algorithm.filter_groups.enable and self.data.gen_batch_size:
            return self.data.gen_batch_size
        return self.data.train_batch_size


def _declared_values(section: Section) -> Iterator[str]:
    """Those of the schema's own keys. Free-form groups, such as `reward_kwargs`, and users' own keys are left out."""
    for name in type(section).model_fields:
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from _declared_values(value)
        elif not isinstance(value, dict):
            yield str(value)
