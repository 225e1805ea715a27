"""FSDP2. One device takes the same route as many."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Shard

from verl_like.parallel.offload import local
from verl_like.parallel.rank import Rank
from verl_like.parallel.torch_private import reset_fsdp
from verl_like.planning.plan import ModelPlan


def shard(
    root: nn.Module, blocks: Iterable[nn.Module], rank: Rank, plan: ModelPlan, experts: Sequence[nn.Module] = ()
) -> None:
    """Shard a model whose parameters are on the meta device, and give the shards memory. Buffers keep their values.

    `experts` are the modules that expert parallelism divides.
    """
    precision = MixedPrecisionPolicy(
        param_dtype=getattr(torch, plan.dtype), reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    offload = CPUOffloadPolicy(pin_memory=rank.device.type == "cuda") if plan.compute_from_host else OffloadPolicy()
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload}
    mesh = rank.mesh(plan.shard_size)
    buffers = dict(root.named_buffers())
    for module in experts:
        expert_mesh = rank.expert_mesh(plan.shard_size, plan.expert_parallel)
        _divide_experts(module, expert_mesh["expert"])
        same_experts = expert_mesh["shard"] if expert_mesh.ndim == 2 else expert_mesh["copy", "shard"]
        fully_shard(module, mesh=same_experts, reshard_after_forward=not plan.keep_gathered, **options)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=not plan.keep_gathered, **options)
    if experts:
        _prefetch_whole_blocks(list(blocks))
    fully_shard(root, mesh=mesh, reshard_after_forward=False, **options)
    root.to_empty(device="cpu" if plan.compute_from_host else rank.device)
    for name, buffer in buffers.items():
        owner, _, leaf = name.rpartition(".")
        setattr(root.get_submodule(owner), leaf, buffer.to(rank.device))


def _divide_experts(module: Any, mesh: DeviceMesh) -> None:
    """Each parameter keeps its whole shape, so checkpoints do not depend on the division."""
    for name, whole in list(module.named_parameters()):
        own = whole.detach()[: len(whole) // mesh.size()].clone()
        divided = DTensor.from_local(own, mesh, [Shard(0)], run_check=False)
        setattr(module, name, nn.Parameter(divided, whole.requires_grad))
    module.expert_group = mesh.get_group()


def _prefetch_whole_blocks(blocks: list[Any]) -> None:
    """FSDP's own prefetching needs the host to run ahead of the device, but the exchange of tokens makes it wait."""
    for earlier, later in itertools.pairwise(blocks):
        earlier.set_modules_to_forward_prefetch(_sharded_modules(later))
        later.set_modules_to_backward_prefetch(_sharded_modules(earlier))


def _sharded_modules(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def reduce_in_backward(root: nn.Module, reduce: bool) -> None:
    """Without reduction, the next backward pass keeps the gathered weights and adds up whole fp32 gradients."""
    sharded = cast(FSDPModule, root)
    sharded.set_requires_gradient_sync(reduce)
    sharded.set_reshard_after_backward(reduce)


def reshard(root: nn.Module) -> None:
    for module in _sharded_modules(root):
        module.reshard()


def forget_unfinished_pass(root: nn.Module) -> None:
    """After an exception inside a forward or backward pass on one rank: drop its gradients and FSDP's bookkeeping."""
    reset_fsdp(root)
    reshard(root)


def own_rows(parameter: Tensor) -> slice:
    """Which rows of the whole tensor this rank holds."""
    if not isinstance(parameter, DTensor):
        return slice(0, len(parameter))
    mesh = parameter.device_mesh
    start = 0
    rows = len(parameter)
    if _has_expert_axis(mesh):  # the experts are divided first
        rows //= mesh.get_group("expert").size()
        start = rows * mesh.get_local_rank("expert")
    rows_per_rank = math.ceil(rows / mesh.get_group("shard").size())
    start += min(rows_per_rank * mesh.get_local_rank("shard"), rows)
    return slice(start, start + len(local(parameter)))


def gather(parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The whole tensor on `device`. Shards are cast before they travel; an unsplit tensor is not copied or cast."""
    if not isinstance(parameter, DTensor) or parameter.device_mesh.size(-1) == 1:
        return local(parameter).to(device)
    mesh = parameter.device_mesh
    own_shard = local(parameter).to(device, dtype)
    if not _has_expert_axis(mesh):
        return _joined(own_shard, mesh, parameter.placements, len(parameter))
    own_experts = _joined(own_shard, mesh["shard"], [Shard(0)], len(parameter) // mesh["expert"].size())
    return _joined(own_experts, mesh["expert"], [Shard(0)], len(parameter))


def _joined(own: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], rows: int) -> Tensor:
    whole = torch.empty(rows, *own.shape[1:], device="meta")
    return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=whole.stride()).full_tensor()


def _has_expert_axis(mesh: DeviceMesh) -> bool:
    return "expert" in (mesh.mesh_dim_names or ())
