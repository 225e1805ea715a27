"""One optimizer update from one mini-batch."""

import gc
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.roles import OptimConfig
from verl_like.dispatch import Output
from verl_like.models.attention import to_device
from verl_like.parallel import fsdp
from verl_like.parallel.offload import Offload
from verl_like.parallel.torch_private import reduce_on_current_stream
from verl_like.sharded.expert_load import ExpertLoad
from verl_like.sharded.optimizer import ShardedAdamW
from verl_like.sharded.sharded_model import PassResults, ShardedModel

log = logging.getLogger(__name__)
Loss = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]


class Learner:
    def __init__(self, model: ShardedModel, config: OptimConfig) -> None:
        self.model = model
        self.limits = model.plan.training
        trained = {name: parameter for name, parameter in model.parameters.items() if parameter.requires_grad}
        shard_group = model.rank.mesh(model.plan.shard_size).get_group("shard")
        self.optimizer = ShardedAdamW(trained, config, shard_group)
        self._offload = Offload()

    def offload(self) -> None:
        if self.model.plan.offload_optimizer and not self.model.plan.compute_from_host:
            self._offload.move_out(self.optimizer.moments.values())

    def restore(self) -> None:
        self._offload.restore()

    def update(self, mini_batch: Batch, loss: Loss, lr: float, *names: str) -> Output:
        """`mini_batch` is this rank's part. Also returns the head's outputs of these `names`, from before the step."""
        output = self.compute_gradients(mini_batch, loss, *names)
        self.restore()
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self.model.version += 1
        return replace(output, shared=output.shared | {"grad_norm": norm})

    def compute_gradients(self, mini_batch: Batch, loss: Loss, *names: str) -> Output:
        """A lone rank that runs out of memory starts again in smaller pieces. Several cannot leave a collective."""
        while True:
            try:
                return self._accumulate(mini_batch, loss, names)
            except torch.OutOfMemoryError:
                if self.model.rank.world_size > 1 or self.limits.tokens <= _longest_sequence(mini_batch):
                    raise
            fsdp.forget_unfinished_pass(self.model.root)
            gc.collect()  # the failed pass's activations hang on its traceback
            tried = min(self.limits.tokens, mini_batch.num_tokens + len(mini_batch.prompt_ids))
            self.limits = replace(self.limits, tokens=max(_longest_sequence(mini_batch), tried // 2))
            log.warning("Out of memory: the mini-batch starts again in pieces of %d tokens.", self.limits.tokens)

    def _accumulate(self, mini_batch: Batch, loss: Loss, names: tuple[str, ...]) -> Output:
        model = self.model
        rank = model.rank
        results = PassResults(mini_batch)
        sums: dict[str, Tensor] = {}
        load = ExpertLoad(model.model)
        with model.gathered():
            for micro_batch in model.split(mini_batch, self.limits):
                rank.tick()
                fsdp.reduce_in_backward(model.root, micro_batch.is_last or not model.plan.keep_gathered)
                with load.counting(is_filler=micro_batch.places is None):
                    forward = model.forward(micro_batch.batch)
                if rank.world_size == 1 and model.plan.keep_gathered:  # it only copies, which nothing need overlap
                    reduce_on_current_stream(model.root, rank.device)
                columns = micro_batch.batch.per_token_columns()
                tokens = {name: to_device(column, rank.device) for name, column in columns.items()}
                value, metrics = loss(forward.outputs, tokens)
                (value * rank.world_size).backward()  # FSDP averages over the ranks; their parts are to be summed
                results.add(micro_batch, forward)
                sums = {name: sums.get(name, 0) + metric.detach() for name, metric in metrics.items()}
        model.finish_gradients()
        totals = {name: float(total) for name, total in sums.items()}
        return Output(results.tokens(*names), results.work | totals, load.metrics())


def _longest_sequence(batch: Batch) -> int:
    return int((batch.prompt_lengths[batch.groups] + batch.lengths).max())
