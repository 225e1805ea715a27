"""AdamW on each rank's own shards, with the global gradient norm."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from verl_like.config.roles import OptimConfig
from verl_like.parallel.offload import local
from verl_like.parallel.torch_private import norms_in_one_launch


class ShardedAdamW:
    """Its state exists from the start and goes by parameter names, so that it loads on any number of ranks."""

    def __init__(self, parameters: dict[str, Tensor], config: OptimConfig, shard_group: dist.ProcessGroup) -> None:
        self._parameters = parameters
        self._config = config
        self._shard_group = shard_group
        self.moments: dict[str, Tensor] = {}
        for kind in ("exp_avg", "exp_avg_sq"):
            for name, parameter in parameters.items():
                self.moments[f"{kind}.{name}"] = torch.zeros_like(parameter, requires_grad=False)
        self._local_moments = {name: local(moment) for name, moment in self.moments.items()}
        self.updates = torch.zeros((), dtype=torch.int64)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip, update and drop the gradients. Returns their norm; if it is not finite, nothing was changed."""
        shards: dict[str, Tensor] = {}
        gradients: list[Tensor] = []
        for name, parameter in self._parameters.items():
            shard = local(parameter)
            if parameter.grad is not None and shard.numel() > 0:
                shards[name] = shard
                gradients.append(local(parameter.grad))
        norm = self._norm(gradients)
        if math.isfinite(norm):
            if shards:
                self._update(shards, gradients, lr, divisor=(norm + 1e-6) / self._config.clip_grad)
            self.updates += 1
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _update(self, parameters: dict[str, Tensor], gradients: list[Tensor], lr: float, divisor: float) -> None:
        """A `divisor` above 1 clips the gradients."""
        device = gradients[0].device
        steps = torch.full((len(gradients),), float(self.updates), device=device)
        adamw(
            params=list(parameters.values()),
            grads=gradients,
            exp_avgs=[self._local_moments[f"exp_avg.{name}"] for name in parameters],
            exp_avg_sqs=[self._local_moments[f"exp_avg_sq.{name}"] for name in parameters],
            max_exp_avg_sqs=[],
            state_steps=list(steps.unbind()),
            fused=True,
            grad_scale=torch.tensor(divisor, device=device) if divisor > 1 else None,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=lr,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _norm(self, gradients: list[Tensor]) -> float:
        square = _sum_of_squares(gradients)
        if self._shard_group.size() > 1:
            dist.all_reduce(square, group=self._shard_group)
        return math.sqrt(square)


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """In float64, on the host."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64)
    if tensors[0].is_cuda:
        norms = norms_in_one_launch(tensors)
    else:  # row by row: the CPU's norm of one long vector is off in the third digit
        norms = [torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32).flatten() for tensor in tensors]
    return torch.hstack(norms).double().square().sum().cpu()
