"""A model sharded over the ranks, and passes over a batch in micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.dispatch import Output
from verl_like.models.blocks import arrange_blocks, blocks_of
from verl_like.models.experts import experts_of
from verl_like.models.heads import Readout
from verl_like.models.packed_model import Head, PackedModel
from verl_like.models.packing import Packed, pack
from verl_like.models.source import ModelSource
from verl_like.models.stock import runs_stock
from verl_like.models.weights import load_weights
from verl_like.parallel import fsdp
from verl_like.parallel.offload import Offload, local
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import Limits, ModelPlan
from verl_like.sharded.disk_progress import ticking_while_written
from verl_like.sharded.micro_batches import filler, micro_batches


class MicroBatch(NamedTuple):
    batch: Batch
    places: Tensor | None  # of its tokens in the whole batch; None for a filler
    is_last: bool


class ForwardPass(NamedTuple):
    outputs: dict[str, Tensor]  # the head's, for each response token
    work: dict[str, int]  # counts for the throughput metrics


class ShardedModel:
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan, make_head: Callable[[Any], Head]) -> None:
        self.rank = rank
        source = source.as_planned(plan)
        self.source = source
        self.plan = plan
        _download(source, rank)
        # Even the reference's weights ask for gradients, which they never get: so it shares the actor's compilation.
        self.model = source.trainable(getattr(torch, plan.master_dtype), getattr(torch, plan.dtype))
        self._vision = source.vision(self.model)
        self.root = PackedModel(self.model, make_head(self.model))
        arrange_blocks(self.model, plan)
        self._divided_experts = experts_of(blocks_of(self.model)) if plan.expert_parallel > 1 else []
        fsdp.shard(self.root, blocks_of(self.model), rank, plan, self._divided_experts)
        load_weights(self.model, source, rank.tick)
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        self.version = 0  # counts changes of the weights
        self.inference_limits = plan.inference
        self.readouts: list[Callable[[Batch, Packed], Readout | None]] = []  # each is asked for every micro-batch
        self.around_forward: Callable[[Batch, Packed], AbstractContextManager[None]] = lambda *_: nullcontext()
        self._ulysses_group = rank.neighbours(plan.sequence_parallel)
        self._offload = Offload()

    def offload(self) -> None:
        if self.plan.offload_weights and not self.plan.compute_from_host:
            self._offload.move_out(self.parameters.values())

    def restore(self) -> None:
        self._offload.restore()

    def stored_tensors(self) -> dict[str, Tensor]:
        """The shards, under their names in a checkpoint."""
        self.restore()
        return {f"model.{name}": parameter.detach() for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def infer(self, batch: Batch, *names: str, may_stop: bool = True) -> Output:
        """The head's outputs of these `names`, for each token of `batch`. A pre-emption drops it, if it `may_stop`."""
        results = PassResults(batch)
        with self.gathered():
            for micro_batch in self.split(batch, self.inference_limits):
                if may_stop:
                    self.rank.tick_or_stop()
                else:
                    self.rank.tick()
                results.add(micro_batch, self.forward(micro_batch.batch))
        return Output(results.tokens(*names), results.work, {})

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Weights may stay gathered within this block, and are shards again after it."""
        self.restore()
        try:
            yield
        finally:
            fsdp.reshard(self.root)

    def finish_gradients(self) -> None:
        """FSDP averages an expert's gradient only over the ranks that hold it, but the tokens came from all."""
        for module in self._divided_experts:
            for parameter in module.parameters():
                if parameter.grad is not None:
                    local(parameter.grad).div_(self.plan.expert_parallel)

    def split(self, batch: Batch, limits: Limits) -> Iterator[MicroBatch]:
        """Every rank gets equally many micro-batches, and at least one. Fillers make up the difference."""
        max_tokens = limits.tokens * self.plan.sequence_parallel
        max_samples = 1 if runs_stock(self.model) else limits.samples
        selections = micro_batches(batch, max_tokens, max_samples, self.plan.key_cost)
        count = self.rank.largest(max(len(selections), 1))
        for index in range(count):
            is_last = index == count - 1
            if index < len(selections):
                samples = selections[index]
                yield MicroBatch(batch.select(samples), batch.token_indices(samples), is_last)
            else:
                yield MicroBatch(filler(batch), None, is_last)

    def forward(self, batch: Batch) -> ForwardPass:
        packed = pack(batch, self.rank.device, self._ulysses_group, self._vision)
        work = {
            "tokens": packed.length,
            "attended_pairs": packed.segments.attended_pairs,
            "scored": int(batch.mask.sum()),
        }
        readouts = [readout for make in self.readouts if (readout := make(batch, packed))]
        with self.around_forward(batch, packed):
            return ForwardPass(self.root(packed, readouts), work)


def _download(source: ModelSource, rank: Rank) -> None:
    """A node other than the driver's may lack a model of the hub. Bytes that arrive count as progress."""
    cache = source.hub_cache()
    if cache is not None:
        with ticking_while_written(cache, rank.tick):
            source.weight_files()


class PassResults:
    """Collects the outputs of micro-batches, which stay on the device until all have been launched."""

    def __init__(self, batch: Batch) -> None:
        self._size = batch.num_tokens
        self._parts: list[tuple[Tensor, dict[str, Tensor]]] = []
        self._work = Counter(tokens=0, attended_pairs=0, scored=0)

    def add(self, micro_batch: MicroBatch, forward: ForwardPass) -> None:
        if micro_batch.places is None:
            return
        outputs = {name: output.detach() for name, output in forward.outputs.items()}
        self._parts.append((micro_batch.places, outputs))
        self._work.update(forward.work)

    @property
    def work(self) -> dict[str, float]:
        return {f"work/{name}": amount for name, amount in self._work.items()}

    def tokens(self, *names: str) -> dict[str, Tensor]:
        columns = {name: torch.zeros(self._size) for name in names}
        for places, outputs in self._parts:
            for name in names:
                columns[name][places] = outputs[name].cpu()
        return columns
