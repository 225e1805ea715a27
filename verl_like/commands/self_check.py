"""Check a machine or a cluster before training on it, with a tiny model.

usage: python -m trainer.self_check [trainer.nnodes=N] [trainer.n_gpus_per_node=N] [KEY=VALUE ...]

It checks the collectives, the gradient on several layouts, and real steps with each engine, with a save and a resume.
Give it the keys of your run: it takes over their parallelism, offloading and compilation.
"""

import logging

from verl_like.commands.checking.gradient import check_gradients
from verl_like.commands.checking.steps import StepChecks
from verl_like.commands.checking.toy_model import toy_model
from verl_like.commands.cli import parse_settings, run_command
from verl_like.config import Config
from verl_like.config.load import load_part
from verl_like.controller import ResourcePool, WorkerGroup, connect
from verl_like.controller.roles import DeviceGroup
from verl_like.errors import RunError
from verl_like.versions import installed_versions, untested
from verl_like.workers.probe import CollectiveProbe

STALL_SECONDS = 300  # compiling shows no progress


def main(arguments: list[str]) -> int:
    config = load_part({"trainer.stall_timeout": STALL_SECONDS} | parse_settings(arguments, __doc__))
    logging.getLogger("verl_like").setLevel(logging.ERROR)  # the plans and warnings of the toy runs would mislead
    for warning in untested(installed_versions()):
        print(warning)
    with connect(config.ray_kwargs.ray_init, config.trainer.nnodes), ResourcePool.of(config) as pool:
        check(pool, config)
    return 0


def check(pool: ResourcePool, config: Config) -> None:
    pool.stage = "the self-check"
    print(f"{pool.nodes} node(s) x {pool.ranks_per_node} rank(s) on {pool.device}")
    with pool.borrowed():
        hardware = DeviceGroup(pool).hardware()
        _check_collectives(pool)
    has_vllm = all(rank.has_vllm for rank in hardware)
    if config.rollout.name == "vllm" and not has_vllm:
        raise RunError(f"The self-check failed: vLLM is not installed for {pool.device} on every node.")
    compiles = config.actor.use_torch_compile
    if compiles is None:
        compiles = pool.device == "cuda"
    with toy_model(pool, config) as model:
        check_gradients(pool, model, compiles)
        steps = StepChecks(pool, config, model)
        steps.check_native_engine()
        if not has_vllm:
            print("vLLM: NOT CHECKED. It is not installed on every node.")
        elif config.rollout.name not in ("native", "hf"):
            steps.check_vllm()
    print("The self-check passed.")


def _check_collectives(pool: ResourcePool) -> None:
    timings = WorkerGroup(pool, "collectives", CollectiveProbe).call_all(CollectiveProbe.collectives)
    for name in timings[0]:
        print(f"{name}: correct, {1000 * max(rank[name] for rank in timings):.1f} ms for 16 MiB per rank")


if __name__ == "__main__":
    run_command(main)
