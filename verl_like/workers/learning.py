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
from verl_like.sharded import checksums, tensor_store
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
        self._saving_folder = Path()
        self._failure: str | None = None

    def offload(self) -> None:
        super().offload()
        self.learner.offload()

    @worker_method()
    def start_saving(self, folder: Path, contents: Collection[str], background: bool) -> None:
        """Training may go on as soon as this returns."""
        self._saving = None
        self._saving_folder = folder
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
        saving = self._saving
        self._saving = None
        failure = tensor_store.failure_of(saving) if saving else None
        if self._failure or failure:
            return self._failure or failure
        try:
            self._write_checksums(self._saving_folder, with_state=saving is not None)
        except OSError as error:
            return str(error)
        return None

    @worker_method()
    def load(self, folder: Path, contents: Collection[str]) -> None:
        tensors = self._tensors(contents)
        if tensors:
            tensor_store.load(tensors, folder / "state", self._saving_group, self.rank.tick)
            self.model.version += 1

    def _write_checksums(self, folder: Path, with_state: bool) -> None:
        if with_state:
            tensor_store.write_checksums(folder / "state", self.rank.index, self.rank.tick)
        if self.rank.index == 0:  # only the weights: people edit the config and the template
            for part in (folder / "huggingface", folder / lora.ADAPTER_FOLDER):
                checksums.write(part, part.glob("*.safetensors"), tick=self.rank.tick)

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
        adapter = {}
        if self.model.source.lora:
            for name, parameter in self.model.parameters.items():
                if parameter.requires_grad:
                    adapter[name] = gather(parameter, parameter.dtype, self.rank.device)
        return adapter

    def _write_adapter(self, folder: Path, adapter: dict[str, Tensor]) -> None:
        with ticking_while_written(folder, self.rank.tick):
            lora.write_adapter(self.model.model, adapter, self.model.source.path, folder)

    def _write_hf_folder(self, folder: Path, with_weights: bool) -> None:
        model = self.model.model
        dtype = getattr(torch, self.model.plan.master_dtype)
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
