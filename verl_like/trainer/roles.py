"""The models that a step calls, and how their workers are started."""

from dataclasses import dataclass

from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import ActorGroup, CriticGroup, ReferenceGroup
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Plan
from verl_like.rollout.sampling import Sampling
from verl_like.trainer.teacher_inputs import Teachers
from verl_like.trainer.teaching import Teaching
from verl_like.workers.actor import ActorWorker
from verl_like.workers.critic import CriticWorker
from verl_like.workers.frozen import ReferenceWorker
from verl_like.workers.student import StudentWorker


@dataclass(frozen=True)
class Roles:
    actor: ActorGroup
    reference: ReferenceGroup | None
    critic: CriticGroup | None
    teaching: Teaching | None = None


def start_roles(
    pool: ResourcePool,
    config: Config,
    sources: dict[str, ModelSource],
    plan: Plan,
    vocabulary: int,
    teachers: Teachers | None = None,
) -> Roles:
    if teachers:
        teachers.fetch_weights()
    policy = sources["actor"]
    temperature = Sampling.of(config.rollout).temperature
    actor = start_actor(pool, config, policy, plan, vocabulary, temperature)
    reference = None
    if config.needs_reference_model:
        reference_plan = plan.models["reference"]
        reference = ReferenceGroup(pool, "reference", ReferenceWorker, policy, reference_plan, vocabulary, temperature)
    critic = None
    if config.uses_critic:
        critic = CriticGroup(pool, "critic", CriticWorker, sources["critic"], plan.models["critic"], config.critic)
    teaching = Teaching(pool, config, teachers, actor, plan, vocabulary) if teachers else None
    return Roles(actor, reference, critic, teaching)


def start_actor(
    pool: ResourcePool, config: Config, source: ModelSource, plan: Plan, vocabulary: int, temperature: float
) -> ActorGroup:
    """One that is only evaluated gets no optimizer."""
    actor_plan = plan.models["actor"]
    if config.trainer.val_only:
        return ActorGroup(pool, "actor", ReferenceWorker, source, actor_plan, vocabulary, temperature)
    arguments = (source, actor_plan, config.actor, vocabulary, temperature)
    if config.distils:
        return ActorGroup(pool, "actor", StudentWorker, *arguments, config.distillation)
    return ActorGroup(pool, "actor", ActorWorker, *arguments)
