"""The teachers in the plan, and what the actor's update holds of them when the loss reads their logits."""

import math
from collections.abc import Sequence
from dataclasses import replace

from verl_like.config import Config
from verl_like.config.distillation import teacher_role
from verl_like.errors import InputError
from verl_like.planning.memory import BYTES, HEAD_CHUNK_LOGITS
from verl_like.planning.plan import Hardware, ModelPlan, ModelShape

BYTES_PER_CHUNK_LOGIT = 10  # for the float32 temporaries of a quarter of the head's chunk


def teacher_roles(config: Config) -> list[str]:
    """Each once. One of them may be the actor."""
    teachers = config.distillation.teachers if config.distils else {}
    return list(dict.fromkeys(teacher_role(name, teacher) for name, teacher in teachers.items()))


def teacher_sequence_parallel(actor: ModelPlan, actor_shape: ModelShape, teacher: ModelShape) -> int:
    """It divides the actor's, because a teacher may be given the actor's own part of a mini-batch."""
    if actor_shape.traits.stock_attention:
        return 1
    return math.gcd(actor.sequence_parallel, teacher.heads, teacher.delta.heads)


def with_teachers(actor: ModelPlan, config: Config, hardware: Hardware, teachers: Sequence[ModelShape]) -> ModelPlan:
    """The device holds their output layers. Their last hidden states for a whole mini-batch wait on the host."""
    loss = config.distillation.distillation_loss
    if not teachers or not loss.reads_logits:
        return actor
    for shape in teachers:
        if shape.traits.stock_attention:
            raise InputError(
                f"distillation.distillation_loss.loss_mode={loss.loss_mode} needs the teacher's last hidden states, "
                f"but a teacher runs through stock transformers, because {shape.traits.why_unpacked}. Use k1 or k3."
            )
    value_bytes = BYTES[actor.dtype]
    output_layers = sum(shape.logits * shape.hidden for shape in teachers) * value_bytes
    temporaries = BYTES_PER_CHUNK_LOGIT * HEAD_CHUNK_LOGITS[hardware.device]
    state = max(shape.hidden for shape in teachers) * value_bytes

    responses = (config.actor.ppo_mini_batch_size or 1) * config.rollout.n
    tokens = responses * config.data.max_response_length // 2  # responses seldom all reach the limit
    tokens_per_rank = tokens * actor.sequence_parallel // hardware.ranks
    return replace(
        actor,
        teacher_bytes=output_layers + temporaries + actor.training.tokens * state,
        teacher_host_bytes=tokens_per_rank * state,
    )
