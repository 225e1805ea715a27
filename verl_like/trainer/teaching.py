"""The teachers' part in a step."""

from collections.abc import Callable, Sequence

import torch

from verl_like.algorithms.distillation import shown_to_teacher
from verl_like.algorithms.losses import TEACHER_PROMPTS
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import ActorGroup, ReferenceGroup
from verl_like.deferred import Rows
from verl_like.dispatch import Output
from verl_like.errors import RunError
from verl_like.planning.plan import Plan
from verl_like.sampling.samples import Sample, groups_of
from verl_like.trainer.passes import column_from
from verl_like.trainer.teacher_inputs import Teachers
from verl_like.workers.frozen import ReferenceWorker
from verl_like.workers.student import StudentWorker


class Teaching:
    """A teacher with weights of its own is a frozen model on the trainer's ranks, like the reference."""

    def __init__(
        self, pool: ResourcePool, config: Config, teachers: Teachers, actor: ActorGroup, plan: Plan, vocabulary: int
    ) -> None:
        self._config = config
        self._teachers = teachers
        self._forwards: list[Callable[[Batch], Output]] = []
        for teacher in teachers.members:
            if teacher.role == "actor":
                self._forwards.append(lambda batch: actor.call_split(StudentWorker.teacher_log_probs, batch))
            else:
                own_plan = plan.models[teacher.role]
                group = ReferenceGroup(pool, teacher.role, ReferenceWorker, teacher.source, own_plan, vocabulary, 1.0)
                self._forwards.append(group.log_probs)

    def taught(self, batch: Batch, samples: Sequence[Sample]) -> Batch:
        """The batch of these samples, with what the loss needs of the teachers."""
        batch = self._assigned(batch, samples)
        if self._config.distillation.distillation_loss.reads_logits:
            return batch  # the actor's ranks ask the teachers themselves
        return batch.with_tokens(teacher_log_probs=self._log_probs(batch))

    def _assigned(self, batch: Batch, samples: Sequence[Sample]) -> Batch:
        indices = []
        privileged = []
        with_images = _groups_with_images(batch)
        for group, members in enumerate(groups_of(samples)):
            prompt = members[0].prompt
            index = self._teachers.index_for(prompt)
            teacher = self._teachers.members[index]
            if group in with_images and teacher.why_no_images:
                raise RunError(f"{prompt.record}: an episode has an image, but {teacher.key} {teacher.why_no_images}.")
            assert not teacher.settings.prompt_key or batch.prompt_lengths[group] == len(prompt.ids)
            indices.append(index)
            privileged.append(self._teachers.privileged_ids(teacher, prompt))
        batch = batch.with_samples(teachers=torch.tensor(indices)[batch.groups])
        return batch.with_extra(TEACHER_PROMPTS, [privileged[group] for group in batch.groups.tolist()])

    def _log_probs(self, batch: Batch) -> Rows:
        arrays = list(Rows.filled(batch.lengths.tolist(), 0.0).arrays)
        for index, forward in enumerate(self._forwards):
            samples = (batch.samples["teachers"] == index).nonzero()[:, 0]
            if not len(samples):
                continue
            log_probs = column_from(forward, "log_probs", shown_to_teacher(batch, samples), self._config)
            for sample, array in zip(samples.tolist(), log_probs.arrays, strict=True):
                arrays[sample] = array
        return Rows(arrays)


def _groups_with_images(batch: Batch) -> set[int]:
    """In the prompt, or in a tool's reply."""
    groups = {group for group, images in enumerate(batch.pictures) if images}
    return groups | {int(batch.groups[sample]) for sample, images in enumerate(batch.reply_pictures) if images}
