"""The teachers of a run and the rows that each one teaches, checked before any model loads."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from verl_like.config import Config
from verl_like.config.distillation import STOCK_TEACHER, TeacherConfig, teacher_role
from verl_like.config.distillation_checks import TEACHERS
from verl_like.config.model import ModelConfig
from verl_like.data.prompts import Prompt, Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError, excerpt
from verl_like.models.admission import admitted_shape
from verl_like.models.rotary import scaling_threshold
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision
from verl_like.planning.plan import ModelShape
from verl_like.sharded import checksums
from verl_like.trainer.inputs import check_length

log = logging.getLogger(__name__)
IMAGE_SETTINGS = (
    "patch_size",
    "merge_size",
    "size",
    "min_pixels",
    "max_pixels",
    "max_image_size",
    "do_image_splitting",
)


@dataclass(frozen=True)
class Teacher:
    key: str  # its entry among the settings
    role: str
    settings: TeacherConfig
    source: ModelSource
    why_no_images: str | None  # None if it can be shown the student's


class Teachers:
    """A teacher's index is its place in `members`."""

    def __init__(self, config: Config, policy: ModelSource, tokenizer: Tokenizer, train: Prompts, longest: int) -> None:
        """`longest` is the most tokens that the student's prompt and response can have."""
        self._config = config
        self._train = train
        self.members: list[Teacher] = []
        self.shapes: dict[str, ModelShape] = {}  # by role, of those with weights of their own
        for name, settings in config.distillation.teachers.items():
            with _naming_model_path(f"{TEACHERS}.{name}"):
                self.members.append(self._checked(name, settings, policy, tokenizer))
        self._index_of_value = {
            value: index for index, teacher in enumerate(self.members) for value in teacher.settings.key
        }
        self._takes_every_row = not self._index_of_value or list(config.distillation.teachers) == [STOCK_TEACHER]
        self._check_rows(longest)

    def index_for(self, prompt: Prompt) -> int:
        if self._takes_every_row:
            return 0
        column = self._config.distillation.teacher_key
        cell = prompt.data_source if column == self._config.data.reward_fn_key else prompt.record.columns.get(column)
        if cell is None:
            raise prompt.record.error(f"the column {column!r} (distillation.teacher_key) is missing or null.")
        value = str(cell).strip()
        if value not in self._index_of_value:
            known = ", ".join(map(repr, self._index_of_value))
            raise prompt.record.error(
                f"no teacher has the key {excerpt(value, 100)!r}, the row's value in the column {column!r}. "
                f"The keys in {TEACHERS} are {known}."
            )
        return self._index_of_value[value]

    def privileged_ids(self, teacher: Teacher, prompt: Prompt) -> np.ndarray:
        """Empty if the teacher reads the student's prompt."""
        column = teacher.settings.prompt_key
        if not column:
            return prompt.ids[:0]
        try:
            return self._train.ids_from_column(prompt, column)
        except InputError as error:
            raise InputError(f"{teacher.key}.prompt_key={column}: {error}") from None

    def fetch_weights(self) -> None:
        for teacher in self.members:
            if teacher.role in self.shapes:
                with _naming_model_path(teacher.key):
                    teacher.source.weight_files()
                    checksums.verify(teacher.source.folder(weights=True))

    def _checked(self, name: str, settings: TeacherConfig, policy: ModelSource, tokenizer: Tokenizer) -> Teacher:
        key = f"{TEACHERS}.{name}"
        role = teacher_role(name, settings)
        if not settings.model_path:
            return Teacher(key, role, settings, policy, None)

        trusted = policy.trust_remote_code if settings.trust_remote_code is None else settings.trust_remote_code
        model = ModelConfig(
            path=settings.model_path, trust_remote_code=trusted, override_config=settings.override_config
        )
        source = ModelSource.of(model, key)
        sees_images = has_vision(source.config())
        own_tokenizer = Tokenizer(source.folder(), trusted, images=sees_images and bool(tokenizer.processor))
        shape = admitted_shape(self._config, source, tokenizer.vocabulary)
        difference = _vocabulary_difference(tokenizer, own_tokenizer)
        if not difference and shape.vocabulary < min(
            tokenizer.vocabulary, policy.config().get_text_config().vocab_size
        ):
            difference = f"its output layer has only {shape.logits} rows"
        if difference:
            raise InputError(
                f"{key}.model_path={settings.model_path} has another vocabulary than the actor: {difference}. "
                "A teacher scores the actor's token ids, so the two must share a tokenizer."
            )
        self.shapes[role] = shape
        return Teacher(key, role, settings, source, _why_no_images(tokenizer, own_tokenizer))

    def _check_rows(self, longest: int) -> None:
        longest_of: dict[int, int] = {}  # the most tokens that each teacher reads at once
        needs_a_look = not self._takes_every_row or self._train.most_images or self.members[0].settings.prompt_key
        for row in range(len(self._train) if needs_a_look else 1):
            prompt = self._train[row]
            index = self.index_for(prompt)
            teacher = self.members[index]
            if prompt.images and teacher.why_no_images:
                raise prompt.record.error(f"the row has an image, but {teacher.key} {teacher.why_no_images}.")
            privileged = len(self.privileged_ids(teacher, prompt))
            length = privileged + self._config.data.max_response_length if privileged else longest
            longest_of[index] = max(length, longest_of.get(index, 0))

        for index, teacher in enumerate(self.members):
            if index not in longest_of:
                log.warning("%s has no row to teach, and its weights are loaded in vain.", teacher.key)
                continue
            with _naming_model_path(teacher.key):
                check_length(teacher.source, longest_of[index], f"Shorten the prompts or responses of {teacher.key}")
            threshold = scaling_threshold(teacher.source.config().get_text_config())
            if threshold and longest <= threshold < longest_of[index]:
                raise InputError(
                    f"{teacher.key}.prompt_key: the teacher's sequences can exceed {threshold} tokens, where its "
                    "rotary frequencies change, and the actor's cannot. Shorten the privileged prompts, or raise "
                    "data.max_response_length."
                )


def _vocabulary_difference(student: Tokenizer, teacher: Tokenizer) -> str | None:
    students = {token_id: token for token, token_id in student.backend.get_vocab().items()}
    teachers = {token_id: token for token, token_id in teacher.backend.get_vocab().items()}
    for token_id in sorted(students.keys() | teachers.keys()):
        if students.get(token_id) != teachers.get(token_id):
            tokens = [repr(ids[token_id]) if token_id in ids else "no token" for ids in (students, teachers)]
            return f"the id {token_id} is {tokens[0]} to the actor, and {tokens[1]} to the teacher"
    return None


def _why_no_images(student: Tokenizer, teacher: Tokenizer) -> str | None:
    """The student's ids hold as many placeholders as its own processor makes tokens of an image."""
    if not student.processor or not teacher.processor:
        return "takes only text"
    ours = student.processor.image_processor.to_dict()
    theirs = teacher.processor.image_processor.to_dict()
    for name in IMAGE_SETTINGS:
        if ours.get(name) != theirs.get(name):
            return f"makes other tokens of it: its processor has {name}={theirs.get(name)}, and not {ours.get(name)}"
    return None


@contextmanager
def _naming_model_path(key: str) -> Iterator[None]:
    """A model's messages name the setting `KEY.path`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(f"{key}.path", f"{key}.model_path")) from None
