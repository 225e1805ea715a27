"""The actor of a run that distils."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.algorithms.distillation import LARGEST, SMALLEST, shown_to_teacher, student_loss
from verl_like.algorithms.policy_losses import Columns
from verl_like.batch import Batch
from verl_like.config.distillation import DistillationConfig, teacher_role
from verl_like.config.roles import ActorConfig
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.errors import RunError
from verl_like.models.attention import to_device
from verl_like.models.heads import LogitRule, language_head
from verl_like.models.packed_model import Head
from verl_like.models.packing import Packed
from verl_like.models.source import ModelSource
from verl_like.models.stock import head_for
from verl_like.models.teacher_kl import OutputLayer, Run, TeacherKl
from verl_like.parallel.fsdp import gather
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.sharded.sharded_model import ShardedModel
from verl_like.workers.actor import ActorWorker
from verl_like.workers.model import ModelWorker


class Lesson(NamedTuple):
    """All that is needed to compute the teachers' logits for this rank's part of a mini-batch."""

    states: Tensor  # [T, hidden], on the host
    layers: list[OutputLayer]  # of the teachers that have a row in the mini-batch


class StudentWorker(ActorWorker):
    """A loss that reads logits asks the teachers on this rank before each update, so none of that meets the driver."""

    def __init__(
        self,
        rank: Rank,
        source: ModelSource,
        plan: ModelPlan,
        config: ActorConfig,
        vocabulary: int,
        temperature: float,
        distillation: DistillationConfig,
    ) -> None:
        super().__init__(rank, source, plan, config, vocabulary, temperature)
        self._actor_config = config
        self._loss_config = distillation.distillation_loss
        self._teacher_roles = [teacher_role(name, teacher) for name, teacher in distillation.teachers.items()]
        self._vocabulary = vocabulary
        self._loss = self._loss_noting_extremes  # type: ignore[assignment]
        self._extremes: list[Tensor] = []  # of each micro-batch: minus the smallest loss, and the largest
        self._lesson: Lesson | None = None
        self.model.readouts.append(self._teacher_kl)

    @worker_method(by_tokens())
    def teacher_log_probs(self, batch: Batch) -> Output:
        """Gives the column `log_probs`, at temperature 1."""
        with _other_head(self.model, language_head(self._vocabulary, 1.0, False, False, self.model.model)):
            return self._infer(batch, "log_probs")

    @worker_method(by_tokens(all_columns=True))
    def update(self, mini_batch: Batch, lr: float, columns: Sequence[str] | None = None) -> Output:
        if "teachers" not in mini_batch:
            raise RunError("With distillation.enabled=true, a step of your own must call `roles.teaching.taught`.")
        if self._loss_config.reads_logits:
            mini_batch = self._ask_teachers(mini_batch)
        output = super().update(mini_batch, lr, columns)
        self._lesson = None
        return replace(output, shared=output.shared | self._take_extremes())

    def _ask_teachers(self, mini_batch: Batch) -> Batch:
        """Sets the lesson. In the result, `teachers` counts among its layers, and `lesson_rows` among its states."""
        teachers: list[ModelWorker] = [self.rank.roles[role] for role in self._teacher_roles]
        width = max(teacher.model.model.get_output_embeddings().in_features for teacher in teachers)
        dtype = getattr(torch, self.model.plan.dtype)
        lesson = Lesson(torch.zeros(max(mini_batch.num_tokens, 1), width, dtype=dtype), [])  # a filler reads row 0
        layer_of_sample = torch.zeros(len(mini_batch), dtype=torch.int64)
        for index, teacher in enumerate(teachers):
            samples = (mini_batch.samples["teachers"] == index).nonzero()[:, 0]
            if not self.rank.largest(len(samples)):
                continue
            assert self.share_size % teacher.share_size == 0
            self.rank.make_room(teacher)
            rows = mini_batch.token_indices(samples)
            _write_states(teacher.model, shown_to_teacher(mini_batch, samples), lesson.states, rows)
            layer_of_sample[samples] = len(lesson.layers)
            lesson.layers.append(_output_layer(teacher.model, self._vocabulary))
        self._lesson = lesson
        return mini_batch.with_samples(teachers=layer_of_sample).with_tokens(
            lesson_rows=torch.arange(mini_batch.num_tokens)
        )

    def _teacher_kl(self, micro_batch: Batch, packed: Packed) -> TeacherKl | None:
        if self._lesson is None:
            return None
        states, layers = self._lesson
        own_states = to_device(states[micro_batch.tokens["lesson_rows"]], self.rank.device)[packed.places]
        runs = [Run(0, len(own_states), layers[0])]
        if len(layers) > 1:  # this waits for the device
            layer_of_row = micro_batch.samples["teachers"][micro_batch.sample_of_token][packed.places.cpu()]
            runs = _runs(layer_of_row, layers)
        return TeacherKl(own_states, runs, self._loss_config, self.model.plan.compile)

    def _loss_noting_extremes(self, outputs: Columns, tokens: Columns) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metrics = student_loss(outputs, tokens, self._actor_config, self._loss_config)
        self._extremes.append(torch.stack([-metrics.pop(SMALLEST), metrics.pop(LARGEST)]).detach())
        return loss, metrics

    def _take_extremes(self) -> dict[str, float]:
        """Over all ranks; 0 if no token was trained."""
        extremes = torch.stack(self._extremes).amax(0).cpu()
        self._extremes = []
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        minus_smallest, largest = extremes.nan_to_num(neginf=0).tolist()
        return {SMALLEST: -minus_smallest, LARGEST: largest}


@contextmanager
def _other_head(model: ShardedModel, head: Head) -> Iterator[None]:
    own_head = model.root.head
    model.root.head = head_for(model.model, head)
    try:
        yield
    finally:
        model.root.head = own_head


def _hidden_states(model: Any, hidden: Tensor, *unused: Any) -> dict[str, Tensor]:
    return {"states": hidden}


@torch.no_grad()
def _write_states(teacher: ShardedModel, batch: Batch, states: Tensor, rows: Tensor) -> None:
    """The last hidden state before each token of `batch` goes to that token's entry of `rows`."""
    with _other_head(teacher, _hidden_states), teacher.gathered():
        for micro_batch in teacher.split(batch, teacher.inference_limits):
            teacher.rank.tick()
            found = teacher.forward(micro_batch.batch).outputs["states"]
            if micro_batch.places is not None:
                states[rows[micro_batch.places], : found.shape[1]] = found.to("cpu", states.dtype)


@torch.no_grad()
def _output_layer(teacher: ShardedModel, vocabulary: int) -> OutputLayer:
    """A copy, which stays on the device when the teacher leaves it."""
    layer = teacher.model.get_output_embeddings()
    dtype = getattr(torch, teacher.plan.dtype)

    def whole(parameter: Tensor) -> Tensor:
        return gather(parameter, dtype, teacher.rank.device).to(dtype, copy=True)

    bias = None if layer.bias is None else whole(layer.bias)
    return OutputLayer(whole(layer.weight), bias, LogitRule.of(teacher.model, vocabulary))


def _runs(layer_of_row: Tensor, layers: Sequence[OutputLayer]) -> list[Run]:
    indices, lengths = layer_of_row.unique_consecutive(return_counts=True)
    stops = list(accumulate(lengths.tolist()))
    return [
        Run(stop - length, stop, layers[index])
        for index, length, stop in zip(indices.tolist(), lengths.tolist(), stops, strict=True)
    ]
