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
        self._parameters, self._config, self._shard_group = parameters, config, shard_group
        self.moments = {
            f"{kind}.{name}": torch.zeros_like(parameter, requires_grad=False)
            for kind in ("exp_avg", "exp_avg_sq")
            for name, parameter in parameters.items()
        }
        self._local_moments = {name: local(moment) for name, moment in self.moments.items()}
        self.updates = torch.zeros((), dtype=torch.int64)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip, update and drop the gradients. Returns their norm; if it is not finite, nothing was changed."""
        found: dict[str, Tensor] = {}
        gradients: list[Tensor] = []
        for name, parameter in self._parameters.items():
            if parameter.grad is not None and (shard := local(parameter)).numel():
                found[name] = shard
                gradients.append(local(parameter.grad))
        norm = self._norm(gradients)
        if math.isfinite(norm):
            if found:
                self._update(found, gradients, lr, shrink=max(1.0, (norm + 1e-6) / self._config.clip_grad))
            self.updates += 1
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _update(self, parameters: dict[str, Tensor], gradients: list[Tensor], lr: float, shrink: float) -> None:
        device = gradients[0].device
        adamw(
            list(parameters.values()),
            gradients,
            [self._local_moments[f"exp_avg.{name}"] for name in parameters],
            [self._local_moments[f"exp_avg_sq.{name}"] for name in parameters],
            [],
            list(torch.full((len(gradients),), float(self.updates), device=device).unbind()),
            fused=True,
            grad_scale=torch.tensor(shrink, device=device) if shrink > 1 else None,
            amsgrad=False,
            beta1=self._config.betas[0],
            beta2=self._config.betas[1],
            lr=lr,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _norm(self, gradients: list[Tensor]) -> float:
        if gradients and gradients[0].is_cuda:
            norms = norms_in_one_launch(gradients)
        else:  # row by row: the CPU's norm of one long vector is off in the third digit
            norms = [torch.linalg.vector_norm(part, dim=-1, dtype=torch.float32).flatten() for part in gradients]
        square = torch.hstack(norms).double().square().sum().cpu() if norms else torch.zeros((), dtype=torch.float64)
        if self._shard_group.size() > 1:
            dist.all_reduce(square, group=self._shard_group)
        return math.sqrt(square)
