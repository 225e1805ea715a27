"""What the settings ask of each role, before memory has a say."""

import math
from dataclasses import dataclass

from verl_like.config import Config
from verl_like.config.roles import FsdpConfig, LearnerConfig, LogProbConfig, ModelConfig, ShardingConfig
from verl_like.errors import InputError
from verl_like.planning.plan import EnginePlan, Hardware, Limits, ModelPlan, ModelShape

A = "actor_rollout_ref"
# Larger micro-batches are no faster.
TRAINING_TOKENS = {"cuda": 32768, "cpu": 2048}
INFERENCE_TOKENS = {"cuda": 65536, "cpu": 4096}
MAX_REQUESTS = {"cuda": 2048, "cpu": 256}
PREFILL_TOKENS = {"cuda": 16384, "cpu": 2048}


@dataclass(frozen=True)
class ModelRequest:
    """A plan whose limits are ceilings, and the choices that the user made (None: open)."""

    shape: ModelShape
    ceiling: ModelPlan
    recompute: bool | None
    keep_gathered: bool | None
    offload_weights: bool | None
    offload_optimizer: bool | None


class Requests:
    """Reads the settings for one kind of hardware, and collects a note for each thing that it adjusts."""

    def __init__(self, config: Config, hardware: Hardware) -> None:
        self.config, self.hardware = config, hardware
        self.notes: list[str] = []
        self.dtype = config.actor.fsdp_config.dtype or ("bfloat16" if hardware.has_bfloat16 else "float32")

    def models(self, shapes: dict[str, ModelShape]) -> dict[str, ModelRequest]:
        config, roles = self.config, self.config.actor_rollout_ref
        inference = self._log_prob_limits(roles.rollout, roles.actor.ulysses_sequence_parallel_size)
        actor = self._learner(
            f"{A}.actor", shapes["actor"], roles.actor, roles.actor.fsdp_config, roles.model, inference
        )
        found = {"actor": actor}
        if config.trainer.val_only:
            found["actor"] = self._frozen(f"{A}.actor", shapes["actor"], 1, inference, roles.actor.fsdp_config)
        if config.needs_reference_model:
            size = self._sequence_parallel(f"{A}.ref", roles.ref.ulysses_sequence_parallel_size or 1, shapes["actor"])
            limits = self._log_prob_limits(roles.ref, size)
            found["reference"] = self._frozen(f"{A}.ref", shapes["actor"], size, limits, roles.ref.fsdp_config)
        if "reward model" in shapes:
            key, role, shape = "reward.reward_model", config.reward.reward_model, shapes["reward model"]
            size = self._sequence_parallel(key, role.ulysses_sequence_parallel_size, shape)
            samples = self._samples(role.use_dynamic_bsz, role.micro_batch_size_per_gpu, role.micro_batch_size, size)
            limits = Limits(role.forward_max_token_len_per_gpu or INFERENCE_TOKENS[self.hardware.device], samples)
            found["reward model"] = self._frozen(key, shape, size, limits, role.fsdp_config)
        if config.uses_critic:
            critic = config.critic
            samples = None if critic.use_dynamic_bsz else critic.forward_micro_batch_size_per_gpu
            inference = Limits(critic.forward_max_token_len_per_gpu or INFERENCE_TOKENS[self.hardware.device], samples)
            found["critic"] = self._learner("critic", shapes["critic"], critic, critic.fsdp, critic.model, inference)
        return found

    def engine(self, shape: ModelShape, longest: int) -> EnginePlan:
        """The cache is sized for a whole step at full length."""
        rollout, data, device = self.config.rollout, self.config.data, self.hardware.device
        key = f"{A}.rollout.tensor_model_parallel_size"
        size = self._dividing(key, rollout.tensor_model_parallel_size)
        name = self._engine_name(shape, size)
        if name == "native" and size > 1:
            self.notes.append(f"No effect: {key} (the native engine keeps one whole copy per device).")
            size = 1
        if name == "vllm" and max(rollout.temperature, rollout.val_kwargs.temperature or 0) > 2:
            raise InputError(f"vLLM takes no {A}.rollout.temperature above 2. Lower it, or use the native engine.")
        if shape.heads % size or (shape.kv_heads % size and size % shape.kv_heads):
            raise InputError(f"{key}={size} cannot split {shape.heads} heads and {shape.kv_heads} key-value heads.")
        if rollout.quantization and (name, device) != ("vllm", "cuda"):
            raise InputError(f"{A}.rollout.quantization={rollout.quantization} needs vLLM on a GPU.")
        groups = math.ceil(self.config.prompts_per_round / (self.hardware.ranks // size))
        requests = rollout.max_num_seqs or min(max(groups * rollout.n, 256), MAX_REQUESTS[device])
        length = min(rollout.max_model_len or longest, longest)
        prompt = max(1, longest - data.max_response_length)
        running = min(requests, max(groups * rollout.n, 64))
        return EnginePlan(
            name=name,
            dtype=rollout.dtype or self.dtype,
            tensor_parallel=size,
            max_length=length,
            max_requests=requests,
            prefill_tokens=rollout.max_num_batched_tokens or PREFILL_TOKENS[device],
            # A later turn of an episode no longer shares its prompt.
            cache_tokens=math.ceil(running / (1 if rollout.runs_agents else rollout.n)) * prompt
            + running * (length - prompt + 128),
            quantization=rollout.quantization,
            graphs=device == "cuda" and not rollout.enforce_eager and (name == "vllm" or not shape.has_experts),
        )

    def _engine_name(self, shape: ModelShape, tensor_parallel: int) -> str:
        name, hardware = self.config.rollout.name, self.hardware
        if name == "vllm" and not hardware.has_vllm:
            raise InputError(
                f"{A}.rollout.name=vllm, but vLLM is not installed for {hardware.device}. "
                f"Install the `vllm` extra, or set {A}.rollout.name=native."
            )
        if name == "sglang":
            self.notes.append(f"{A}.rollout.name=sglang: SGLang is not supported, so the default engine runs.")
        elif name != "auto":
            return "vllm" if name == "vllm" else "native"
        if not hardware.has_vllm:
            name, reason = "native", "vLLM is not installed"
        elif self.config.rollout.quantization:
            name, reason = "vllm", "8-bit rollout needs it"
        elif tensor_parallel > 1:
            name, reason = "vllm", "tensor parallelism needs it"
        elif hardware.device == "cpu":
            name, reason = "native", "it starts faster on a CPU"
        elif self.config.rollout.runs_agents:
            name, reason = "vllm", "it keeps an episode's cache from turn to turn"
        elif shape.has_experts or shape.parameters > 8e9:
            name, reason = "vllm", "the native engine was measured only on dense models below 8B"
        else:
            name, reason = "native", "it was measured to be faster on dense models of this size"
        self.notes.append(f"Engine: {name}, because {reason}.")
        return name

    def _learner(
        self, key: str, shape: ModelShape, role: LearnerConfig, fsdp: FsdpConfig, model: ModelConfig, inference: Limits
    ) -> ModelRequest:
        size = self._sequence_parallel(key, role.ulysses_sequence_parallel_size, shape)
        samples = self._samples(
            role.use_dynamic_bsz, role.ppo_micro_batch_size_per_gpu, role.ppo_micro_batch_size, size
        )
        ceiling = ModelPlan(
            dtype=fsdp.dtype or self.dtype,
            master_dtype=fsdp.model_dtype,
            shard_size=self._shard_size(key, fsdp),
            sequence_parallel=size,
            training=Limits(role.ppo_max_token_len_per_gpu or TRAINING_TOKENS[self.hardware.device], samples),
            inference=inference,
            offload_activations=model.enable_activation_offload,
            compute_from_host=fsdp.offload_policy,
            compile=self._compiles(shape),
        )
        recompute = model.enable_activation_offload or model.enable_gradient_checkpointing
        keep = None if fsdp.reshard_after_forward is None else not fsdp.reshard_after_forward
        keep = False if fsdp.offload_policy else keep
        return ModelRequest(shape, ceiling, recompute, keep, fsdp.param_offload, fsdp.optimizer_offload)

    def _frozen(self, key: str, shape: ModelShape, size: int, limits: Limits, fsdp: ShardingConfig) -> ModelRequest:
        ceiling = ModelPlan(
            dtype=self.dtype,
            master_dtype=self.dtype,
            shard_size=self._shard_size(key, fsdp),
            sequence_parallel=size,
            inference=limits,
            compute_from_host=fsdp.offload_policy,
            compile=self._compiles(shape),
            trained=False,
        )
        return ModelRequest(shape, ceiling, False, fsdp.reshard_after_forward is False, fsdp.param_offload, False)

    def _compiles(self, shape: ModelShape) -> bool:
        wanted = self.config.actor.use_torch_compile
        return self.hardware.device == "cuda" and not shape.has_experts if wanted is None else wanted

    def _log_prob_limits(self, role: LogProbConfig, sequence_parallel: int) -> Limits:
        sizes = role.log_prob_micro_batch_size_per_gpu, role.log_prob_micro_batch_size
        samples = self._samples(role.log_prob_use_dynamic_bsz, *sizes, sequence_parallel)
        return Limits(role.log_prob_max_token_len_per_gpu or INFERENCE_TOKENS[self.hardware.device], samples)

    def _samples(
        self, dynamic: bool | None, per_gpu: int | None, total: int | None, sequence_parallel: int
    ) -> int | None:
        if dynamic or not (per_gpu or total):
            return None
        return per_gpu or max(1, (total or 0) * sequence_parallel // self.hardware.ranks)

    def _shard_size(self, key: str, fsdp: ShardingConfig) -> int:
        return self.hardware.ranks if fsdp.fsdp_size < 1 else self._dividing(f"fsdp_size of {key}", fsdp.fsdp_size)

    def _sequence_parallel(self, key: str, wanted: int, shape: ModelShape) -> int:
        key += ".ulysses_sequence_parallel_size"
        size = self._dividing(key, wanted)
        if shape.heads % size:
            valid = [n for n in range(1, shape.heads + 1) if shape.heads % n == 0 == self.hardware.ranks % n]
            raise InputError(
                f"{key}={size} cannot split the model's {shape.heads} attention heads. Use one of {valid}."
            )
        return size

    def _dividing(self, key: str, wanted: int) -> int:
        ranks = self.hardware.ranks
        size = max(n for n in range(1, min(wanted, ranks) + 1) if ranks % n == 0)
        if size != wanted:
            self.notes.append(f"{key}={wanted} does not divide {ranks} device(s); using {size}.")
        return size
