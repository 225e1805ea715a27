"""Workers for checking a cluster: its collectives, and the gradient that it computes."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.batch import Batch
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.parallel.fsdp import gather
from verl_like.workers.actor import ActorWorker
from verl_like.workers.base import Worker

ELEMENTS = 2**22


class CollectiveProbe(Worker):
    @worker_method()
    def collectives(self) -> dict[str, float]:
        """Seconds for 16 MiB per rank in each collective that training uses. A wrong result raises."""
        size = self.rank.world_size
        device = self.rank.device
        part = ELEMENTS // size
        mine = torch.full((part * size,), float(self.rank.index), device=device)
        every_rank = torch.arange(size, device=device).float().repeat_interleave(part)
        total = torch.full_like(mine, size * (size - 1) / 2)
        checks: dict[str, tuple[Any, Tensor]] = {
            "all-reduce": (lambda out: dist.all_reduce(out.copy_(mine)), total),
            "all-gather": (lambda out: dist.all_gather_into_tensor(out, mine[:part]), every_rank),
            "reduce-scatter": (lambda out: dist.reduce_scatter_tensor(out, mine), total[:part]),
            "all-to-all": (lambda out: dist.all_to_all_single(out, mine), every_rank),
        }
        seconds = {}
        for name, (collective, expected) in checks.items():
            for _ in range(2):  # the first call also sets up connections
                self.rank.tick()
                result = torch.empty_like(expected)
                start = time.perf_counter()
                collective(result)
                if not torch.equal(result, expected):
                    raise RuntimeError(f"{name} gave a wrong result.")
                seconds[name] = time.perf_counter() - start
        return seconds


class GradientProbe(ActorWorker):
    @worker_method(by_tokens(all_columns=True))
    def backward(self, mini_batch: Batch) -> Output:
        """An update without its optimizer step."""
        for parameter in self.model.parameters.values():
            parameter.grad = None
        return self.learner.compute_gradients(mini_batch, self._loss, "log_probs", "entropy")

    @worker_method()
    def gradients(self) -> dict[str, Tensor]:
        trained = {name: p.grad for name, p in self.model.parameters.items() if p.grad is not None}
        return {name: gather(gradient, torch.float32, self.rank.device).cpu() for name, gradient in trained.items()}


class FileCourier(Worker):
    """Gives every node a copy of a folder of the driver's, under the same path."""

    @worker_method()
    def deliver(self, folder: Path, files: dict[str, bytes]) -> None:
        with contextlib.suppress(FileExistsError):  # the driver, or another rank of this node, has made it
            folder.mkdir(parents=True)
            for name, content in files.items():
                (folder / name).write_bytes(content)

    @worker_method()
    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # the ranks of a node all try
