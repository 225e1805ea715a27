"""The root of the settings, and the sections that belong to no single model."""

from typing import Annotated, Any

from verl_like.config.algorithm import AlgorithmConfig
from verl_like.config.data import DataConfig
from verl_like.config.reward import RewardConfig
from verl_like.config.roles import ActorConfig, ActorRolloutRefConfig, CriticConfig, FsdpConfig, RolloutConfig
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
    trainer: TrainerConfig = TrainerConfig()
    global_profiler: ProfilerConfig = ProfilerConfig()
    ray_kwargs: RayConfig = RayConfig()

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

    def recorded(self) -> dict[str, Any]:
        """As JSON, for files and trackers. The values of environment variables may be secrets, and are left out."""
        settings = self.model_dump(mode="json")
        environment = settings["ray_kwargs"]["ray_init"].get("runtime_env") or {}
        if environment.get("env_vars"):
            environment["env_vars"] = dict.fromkeys(environment["env_vars"], "...")
        return settings

    @property
    def uses_critic(self) -> bool:
        wanted = self.algorithm.adv_estimator == "gae" if self.critic.enable is None else self.critic.enable
        return wanted and not self.trainer.val_only

    @property
    def uses_reference(self) -> bool:
        return (self.actor.use_kl_loss or self.algorithm.use_kl_in_reward) and not self.trainer.val_only

    @property
    def needs_reference_model(self) -> bool:
        """With a fresh adapter, the reference is the actor with the adapter off."""
        model = self.actor_rollout_ref.model
        return self.uses_reference and not (model.lora_rank and not model.lora_adapter_path)

    @property
    def prompts_per_round(self) -> int:
        return (self.algorithm.filter_groups.enable and self.data.gen_batch_size) or self.data.train_batch_size
