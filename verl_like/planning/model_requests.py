"""What the settings ask of each model, before memory has a say."""

import math
from dataclasses import dataclass, replace

from verl_like.config import Config
from verl_like.config.roles import FsdpConfig, LearnerConfig, LogProbConfig, ModelConfig, ShardingConfig
from verl_like.errors import InputError
from verl_like.planning.plan import Hardware, Limits, ModelPlan, ModelShape
from verl_like.planning.settings import ROLES, compute_dtype, group_size, setting_or
from verl_like.planning.teachers import teacher_roles, teacher_sequence_parallel, with_teachers

# Larger micro-batches are no faster.
TRAINING_TOKENS = {"cuda": 32768, "cpu": 2048}
INFERENCE_TOKENS = {"cuda": 65536, "cpu": 4096}


@dataclass(frozen=True)
class ModelRequest:
    """A plan whose limits are ceilings, and the choices that the user made. None leaves a choice to the planner."""

    shape: ModelShape
    ceiling: ModelPlan
    recompute: bool | None
    keep_gathered: bool | None
    offload_weights: bool | None
    offload_optimizer: bool | None
    expert_parallel: int | None = 1


@dataclass(frozen=True)
class ModelRequests:
    """Reads the settings for the trainer's hardware, and adds a note for each one that it adjusts."""

    config: Config
    hardware: Hardware
    notes: list[str]

    def by_role(self, shapes: dict[str, ModelShape]) -> dict[str, ModelRequest]:
        requests = {"actor": self._actor(shapes["actor"])}
        if self.config.needs_reference_model:
            requests["reference"] = self._reference(shapes["actor"])
        if "reward model" in shapes:
            requests["reward model"] = self._reward_model(shapes["reward model"])
        if self.config.uses_critic:
            requests["critic"] = self._critic(shapes["critic"])
        return requests | self._distillation(requests["actor"], shapes)

    def _distillation(self, actor: ModelRequest, shapes: dict[str, ModelShape]) -> dict[str, ModelRequest]:
        """The teachers, which share their sequences among ranks as the actor does, and the actor beside them."""
        settings = self.config.distillation
        roles = teacher_roles(self.config)
        ceiling = with_teachers(actor.ceiling, self.config, self.hardware, [shapes[role] for role in roles])
        requests = {"actor": replace(actor, ceiling=ceiling)}
        for role in roles:
            if role != "actor":
                size = teacher_sequence_parallel(ceiling, actor.shape, shapes[role])
                inference = self._log_prob_limits(settings, size)
                requests[role] = self._frozen("distillation", shapes[role], size, inference, settings.fsdp_config)
        return requests

    def _actor(self, shape: ModelShape) -> ModelRequest:
        key = f"{ROLES}.actor"
        actor = self.config.actor
        inference = self._log_prob_limits(self.config.rollout, actor.ulysses_sequence_parallel_size)
        if self.config.trainer.val_only:
            return self._frozen(key, shape, 1, inference, actor.fsdp_config)
        return self._learner(key, shape, actor, actor.fsdp_config, self.config.actor_rollout_ref.model, inference)

    def _reference(self, shape: ModelShape) -> ModelRequest:
        key = f"{ROLES}.ref"
        reference = self.config.actor_rollout_ref.ref
        sequence_parallel = self._sequence_parallel(key, reference.ulysses_sequence_parallel_size or 1, shape)
        inference = self._log_prob_limits(reference, sequence_parallel)
        return self._frozen(key, shape, sequence_parallel, inference, reference.fsdp_config)

    def _reward_model(self, shape: ModelShape) -> ModelRequest:
        key = "reward.reward_model"
        model = self.config.reward.reward_model
        sequence_parallel = self._sequence_parallel(key, model.ulysses_sequence_parallel_size, shape)
        samples = self._most_samples(
            model.use_dynamic_bsz, model.micro_batch_size_per_gpu, model.micro_batch_size, sequence_parallel
        )
        inference = self._inference_limits(model.forward_max_token_len_per_gpu, samples)
        return self._frozen(key, shape, sequence_parallel, inference, model.fsdp_config)

    def _critic(self, shape: ModelShape) -> ModelRequest:
        critic = self.config.critic
        samples = None if critic.use_dynamic_bsz else critic.forward_micro_batch_size_per_gpu
        inference = self._inference_limits(critic.forward_max_token_len_per_gpu, samples)
        return self._learner("critic", shape, critic, critic.fsdp, critic.model, inference)

    def _learner(
        self, key: str, shape: ModelShape, role: LearnerConfig, fsdp: FsdpConfig, model: ModelConfig, inference: Limits
    ) -> ModelRequest:
        sequence_parallel = self._sequence_parallel(key, role.ulysses_sequence_parallel_size, shape)
        tokens = role.ppo_max_token_len_per_gpu or TRAINING_TOKENS[self.hardware.device]
        samples = self._most_samples(
            role.use_dynamic_bsz, role.ppo_micro_batch_size_per_gpu, role.ppo_micro_batch_size, sequence_parallel
        )
        ceiling = ModelPlan(
            dtype=fsdp.dtype or compute_dtype(self.config, self.hardware),
            master_dtype=fsdp.model_dtype,
            shard_size=self._shard_size(key, fsdp),
            sequence_parallel=sequence_parallel,
            training=Limits(tokens, samples),
            inference=inference,
            offload_activations=model.enable_activation_offload,
            compute_from_host=fsdp.offload_policy,
            compile=self._compiles(shape),
        )
        if fsdp.offload_policy:
            keep_gathered = False
        elif fsdp.reshard_after_forward is None:
            keep_gathered = None
        else:
            keep_gathered = not fsdp.reshard_after_forward
        return ModelRequest(
            shape,
            ceiling,
            recompute=model.enable_activation_offload or model.enable_gradient_checkpointing,
            keep_gathered=keep_gathered,
            offload_weights=fsdp.param_offload,
            offload_optimizer=fsdp.optimizer_offload,
            expert_parallel=self._expert_parallel(key, fsdp, shape, ceiling),
        )

    def _frozen(
        self, key: str, shape: ModelShape, sequence_parallel: int, inference: Limits, fsdp: ShardingConfig
    ) -> ModelRequest:
        dtype = compute_dtype(self.config, self.hardware)
        ceiling = ModelPlan(
            dtype=dtype,
            master_dtype=dtype,
            shard_size=self._shard_size(key, fsdp),
            sequence_parallel=sequence_parallel,
            inference=inference,
            compute_from_host=fsdp.offload_policy,
            compile=self._compiles(shape),
            trained=False,
        )
        return ModelRequest(
            shape,
            ceiling,
            recompute=False,
            keep_gathered=fsdp.reshard_after_forward is False,
            offload_weights=fsdp.param_offload,
            offload_optimizer=False,
            expert_parallel=self._expert_parallel(key, fsdp, shape, ceiling),
        )

    def _compiles(self, shape: ModelShape) -> bool:
        pays_off = self.hardware.device == "cuda" and shape.is_traceable
        return setting_or(self.config.actor.use_torch_compile, pays_off)

    def _log_prob_limits(self, role: LogProbConfig, sequence_parallel: int) -> Limits:
        samples = self._most_samples(
            role.log_prob_use_dynamic_bsz,
            role.log_prob_micro_batch_size_per_gpu,
            role.log_prob_micro_batch_size,
            sequence_parallel,
        )
        return self._inference_limits(role.log_prob_max_token_len_per_gpu, samples)

    def _inference_limits(self, tokens: int | None, samples: int | None) -> Limits:
        return Limits(tokens or INFERENCE_TOKENS[self.hardware.device], samples)

    def _most_samples(
        self, by_tokens_alone: bool | None, per_gpu: int | None, total: int | None, sequence_parallel: int
    ) -> int | None:
        """In one micro-batch. `total` is summed over the data-parallel ranks."""
        if by_tokens_alone:
            return None
        if per_gpu:
            return per_gpu
        if total:
            return max(1, total * sequence_parallel // self.hardware.ranks)
        return None

    def _shard_size(self, key: str, fsdp: ShardingConfig) -> int:
        if fsdp.fsdp_size < 1:
            return self.hardware.ranks
        return group_size(f"fsdp_size of {key}", fsdp.fsdp_size, self.hardware.ranks, self.notes)

    def _expert_parallel(self, role_key: str, fsdp: ShardingConfig, shape: ModelShape, plan: ModelPlan) -> int | None:
        key = f"expert_parallel_size of {role_key}"
        wanted = fsdp.expert_parallel_size
        if not shape.experts.count:
            if wanted and wanted > 1:
                self.notes.append(f"No effect: {key} (the model has no experts that can be divided among devices).")
            return 1
        if wanted is None:
            return None
        size = group_size(key, wanted, math.gcd(shape.experts.count, plan.shard_size), notes=[])
        if size != wanted:
            self.notes.append(
                f"{key}={wanted} must divide both {shape.experts.count} experts and the {plan.shard_size} device(s) "
                f"that share a copy of the model; using {size}."
            )
        return size

    def _sequence_parallel(self, role_key: str, wanted: int, shape: ModelShape) -> int:
        key = f"{role_key}.ulysses_sequence_parallel_size"
        ranks = self.hardware.ranks
        size = group_size(key, wanted, ranks, self.notes)
        if shape.traits.stock_attention:  # planning/architecture.py takes Ulysses from such a model
            return size
        heads = math.gcd(shape.heads, shape.delta.heads)
        if heads % size and self.config.actor_rollout_ref.fit_layout:
            lowered = max(n for n in range(1, size) if heads % n == 0 and ranks % n == 0)
            self.notes.append(f"{key}={size} cannot split the model's heads; using {lowered}.")
            return lowered
        if heads % size:
            valid = [n for n in range(1, heads + 1) if heads % n == 0 and ranks % n == 0]
            kinds = f"{shape.heads} attention heads"
            if shape.delta.heads:
                kinds += f" and {shape.delta.heads} heads of the delta rule"
            raise InputError(f"{key}={size} cannot split the model's {kinds}. Use one of {valid}.")
        return size
