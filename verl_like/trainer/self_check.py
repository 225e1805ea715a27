"""Check a machine or a cluster before training on it: collectives on all ranks, then the gradient on several layouts.

usage: python -m trainer.self_check [trainer.nnodes=N] [trainer.n_gpus_per_node=N] [KEY=VALUE ...]
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.utils.logging import disable_progress_bar

from verl_like.algorithms.losses import actor_loss
from verl_like.algorithms.mini_batches import mini_batches
from verl_like.batch import Batch
from verl_like.config.load import load_part
from verl_like.config.roles import ActorConfig
from verl_like.controller import ResourcePool, WorkerGroup, connect
from verl_like.errors import RunError
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.planning.plan import Limits, ModelPlan
from verl_like.trainer.cli import parse_settings, run_command
from verl_like.workers.probe import CollectiveProbe, PortableProbe

VOCABULARY = 256
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}  # of the gradient's error, relative to its norm
STALL_SECONDS = 120


def main(arguments: list[str]) -> int:
    config = load_part({"trainer.stall_timeout": STALL_SECONDS} | parse_settings(arguments, __doc__))
    with connect(config.ray_kwargs.ray_init, config.trainer.nnodes), ResourcePool.of(config) as pool:
        check(pool)
    return 0


def check(pool: ResourcePool) -> None:
    pool.stage = "the self-check"
    print(f"{pool.nodes} node(s) x {pool.ranks_per_node} rank(s) on {pool.device}")
    timings = WorkerGroup(pool, "collectives", CollectiveProbe).collectives()
    for name in timings[0]:
        print(f"{name}: correct, {1000 * max(rank[name] for rank in timings):.1f} ms for 16 MiB per rank")
    actor = load_part({"actor_rollout_ref.actor.entropy_coeff": 0.01}).actor
    batch = _mini_batch(actor, groups=2 * pool.size + 1)
    files, expected = _model_and_gradient(batch, actor)
    for plan in _layouts(pool):
        probe = WorkerGroup(pool, "gradient", PortableProbe, files, plan, actor, VOCABULARY, 1.0)
        probe.backward(batch)
        error = max(float((_flat(found) - expected).norm() / expected.norm()) for found in probe.gradients())
        layout = f"{plan.dtype}, sharded over {plan.shard_size}, Ulysses {plan.sequence_parallel}"
        print(f"{layout}: the gradient is within {error:.1e} of the plain one")
        if not error <= TOLERANCES[plan.dtype]:
            raise RunError(f"The self-check failed for {layout}: the limit is {TOLERANCES[plan.dtype]:g}.")
    print("The self-check passed.")


def _layouts(pool: ResourcePool) -> Iterator[ModelPlan]:
    for dtype in TOLERANCES if pool.device == "cuda" else ["float32"]:
        plan = ModelPlan(dtype, shard_size=pool.size, training=Limits(64))
        yield plan
        if pool.size % 2 == 0:
            yield replace(plan, sequence_parallel=2, keep_gathered=True)
        if pool.nodes > 1:
            yield replace(plan, shard_size=pool.ranks_per_node)


def _mini_batch(actor: ActorConfig, groups: int) -> Batch:
    torch.manual_seed(0)
    prompts, responses = (
        [torch.randint(VOCABULARY, (length,)).tolist() for length in torch.randint(1, 24, (count,)).tolist()]
        for count in (groups, 3 * groups)
    )
    batch = Batch.from_lists(prompts, [index // 3 for index in range(3 * groups)], responses)
    whole = actor.model_copy(update={"ppo_mini_batch_size": groups})
    return next(mini_batches(batch.with_tokens(advantages=batch.spread(torch.randn(len(batch)))), whole, (0,)))


def _model_and_gradient(batch: Batch, actor: ActorConfig) -> tuple[dict[str, bytes], Tensor]:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        Qwen2ForCausalLM(Qwen2Config(**sizes, vocab_size=VOCABULARY, num_hidden_layers=2)).save_pretrained(folder)
        model = plain_model(folder)
        actor_loss(plain_outputs(model, batch, VOCABULARY), batch.tokens, actor)[0].backward()
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return files, _flat({name: parameter.grad for name, parameter in model.named_parameters()})


def _flat(gradients: dict[str, Tensor]) -> Tensor:
    return torch.cat([gradients[name].flatten() for name in sorted(gradients)])


if __name__ == "__main__":
    run_command(main)
