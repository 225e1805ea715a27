"""What the trained roles share: an optimizer, and checkpoints."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from verl_like.config.roles import OptimConfig
from verl_like.dispatch import worker_method
from verl_like.models import export, lora
from verl_like.models.packed_model import Head
from verl_like.models.source import ModelSource
from verl_like.models.weights import stored_buffers, whole_weights
from verl_like.parallel.fsdp import gather
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.sharded import tensor_store
from verl_like.sharded.disk_progress import ticking_while_written
from verl_like.sharded.learner import Learner
from verl_like.workers.model import ModelWorker


class LearningWorker(ModelWorker):
    def __init__(
        self, rank: Rank, source: ModelSource, plan: ModelPlan, optim: OptimConfig, make_head: Callable[[Any], Head]
    ) -> None:
        super().__init__(rank, source, plan, make_head)
        self.learner = Learner(self.model, optim)
        self._saving_group = rank.private_group(f"saving {type(self).__name__}")
        self._saving: Future[Any] | None = None
        self._failure: str | None = None

    def offload(self) -> None:
        super().offload()
        self.learner.offload()

    @worker_method()
    def start_saving(self, folder: Path, contents: Collection[str], background: bool) -> None:
        """Training may go on as soon as this returns."""
        self._saving = None
        self._failure = None
        tensors = self._tensors(contents)
        if "model" in contents:  # only an export reads them: a resume takes them from the model's own files
            tensors |= {f"model.{name}": buffer for name, buffer in stored_buffers(self.model.model).items()}
        adapter = self._whole_adapter()
        try:
            self._write_hf_folder(folder / "huggingface", "hf_model" in contents)
            if adapter and self.rank.index == 0:
                self._write_adapter(folder / lora.ADAPTER_FOLDER, adapter)
        except (OSError, SafetensorError) as error:  # the other ranks must not be left alone in the collectives below
            self._failure = str(error)
        if tensors:
            self._saving = tensor_store.start_saving(
                tensors, folder / "state", self._saving_group, background, self.rank.tick
            )

    @worker_method(aside=True)
    def finish_saving(self) -> str | None:
        """Wait for the files. Returns what went wrong, if anything did."""
        failure = tensor_store.failure_of(self._saving) if self._saving else None
        self._saving = None
        return self._failure or failure

    @worker_method()
    def load(self, folder: Path, contents: Collection[str]) -> None:
        if tensors := self._tensors(contents):
            tensor_store.load(tensors, folder / "state", self._saving_group, self.rank.tick)
            self.model.version += 1

    def _tensors(self, contents: Collection[str]) -> dict[str, Tensor]:
        self.rank.make_room(self)
        self.model.restore()
        tensors = self.model.stored_tensors() if "model" in contents else {}
        if "optimizer" in contents:
            self.learner.restore()
            optimizer = self.learner.optimizer
            state = optimizer.moments | {"updates": optimizer.updates}
            tensors |= {f"optimizer.{name}": tensor for name, tensor in state.items()}
        return tensors

    def _whole_adapter(self) -> dict[str, Tensor]:
        parameters = self.model.parameters.items() if self.model.source.lora else ()
        return {name: gather(p, p.dtype, self.rank.device) for name, p in parameters if p.requires_grad}

    def _write_adapter(self, folder: Path, adapter: dict[str, Tensor]) -> None:
        with ticking_while_written(folder, self.rank.tick):
            lora.write_adapter(self.model.model, adapter, self.model.source.path, folder)

    def _write_hf_folder(self, folder: Path, with_weights: bool) -> None:
        model, dtype = self.model.model, getattr(torch, self.model.plan.master_dtype)
        weights = iter(whole_weights(model, dtype, self.rank) if with_weights else ())
        try:
            if self.rank.index == 0:
                export.copy_side_files(self.model.source, folder)
                export.write_config(model, dtype, folder)
                if with_weights:
                    with ticking_while_written(folder, self.rank.tick):
                        export.write_weights(model, weights, dtype, folder)
        finally:
            for _ in weights:  # every rank joins every gather
                pass
