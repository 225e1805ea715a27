"""The gradient on several layouts of the ranks, against the plain one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from verl_like.algorithms.losses import actor_loss
from verl_like.algorithms.mini_batches import mini_batches
from verl_like.batch import Batch
from verl_like.commands.checking.toy_model import VOCABULARY
from verl_like.config.load import load_part
from verl_like.config.roles import ActorConfig
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.errors import RunError
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Limits, ModelPlan
from verl_like.workers.probe import GradientProbe

TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}  # of the gradient's error, relative to its norm


def check_gradients(pool: ResourcePool, folder: Path, compiles: bool) -> None:
    actor = load_part({"actor_rollout_ref.actor.entropy_coeff": 0.01}).actor
    batch = _mini_batch(actor, groups=2 * pool.size + 1)
    model = plain_model(folder)
    loss, _ = actor_loss(plain_outputs(model, batch, VOCABULARY), batch.tokens, actor)
    loss.backward()
    expected = _flat({name: parameter.grad for name, parameter in model.named_parameters()})
    for plan in _layouts(pool, compiles):
        with pool.borrowed():
            probe = WorkerGroup(pool, "gradient", GradientProbe, ModelSource(str(folder)), plan, actor, VOCABULARY, 1.0)
            probe.call_split(GradientProbe.backward, batch)
            gradients = probe.call_all(GradientProbe.gradients)
            errors = torch.stack([(_flat(of_rank) - expected).norm() for of_rank in gradients])
        error = float(errors.max() / expected.norm())
        layout = _described(plan)
        print(f"{layout}: the gradient is within {error:.1e} of the plain one")
        if not error <= TOLERANCES[plan.dtype]:
            raise RunError(f"The self-check failed for {layout}: the limit is {TOLERANCES[plan.dtype]:g}.")


def _layouts(pool: ResourcePool, compiles: bool) -> Iterator[ModelPlan]:
    for dtype in TOLERANCES if pool.device == "cuda" else ["float32"]:
        plan = ModelPlan(dtype, shard_size=pool.size, training=Limits(64))
        yield plan
        if pool.size % 2 == 0:
            yield replace(plan, sequence_parallel=2, keep_gathered=True)
        if pool.nodes > 1:
            yield replace(plan, shard_size=pool.ranks_per_node)
        elif pool.size > 2 and pool.size % 2 == 0:
            yield replace(plan, shard_size=2)
    if compiles:
        yield replace(plan, compile=True)


def _described(plan: ModelPlan) -> str:
    layout = f"{plan.dtype}, sharded over {plan.shard_size}, Ulysses {plan.sequence_parallel}"
    return f"{layout}, compiled" if plan.compile else layout


def _mini_batch(actor: ActorConfig, groups: int) -> Batch:
    def random_sequences(count: int) -> list[list[int]]:
        return [torch.randint(VOCABULARY, (length,)).tolist() for length in torch.randint(1, 24, (count,)).tolist()]

    torch.manual_seed(0)
    prompts = random_sequences(groups)
    responses = random_sequences(3 * groups)
    batch = Batch.from_lists(prompts, [index // 3 for index in range(3 * groups)], responses)
    batch = batch.with_tokens(advantages=batch.spread(torch.randn(len(batch))))
    whole = actor.model_copy(update={"ppo_mini_batch_size": groups})
    return next(mini_batches(batch, whole, (0,)))


def _flat(gradients: dict[str, Tensor]) -> Tensor:
    return torch.cat([gradients[name].flatten() for name in sorted(gradients)])
