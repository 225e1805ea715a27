"""The ragged batch: flat token arrays and lengths, with no padding. A prompt is stored once for its whole group."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from verl_like.deferred import Deferred, Rows
from verl_like.images import EncodedImage

SLICE_TOKENS = 2**17  # so few that a slice's temporary tensors stay in the processor's cache


def offsets_of(lengths: Tensor) -> Tensor:
    """[N] lengths to [N + 1] start offsets."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The indices `start, ..., start + length - 1` of every span, in one vector."""
    offsets = offsets_of(lengths)
    return torch.arange(int(offsets[-1])) + (starts - offsets[:-1]).repeat_interleave(lengths)


def _copy_of_spans(column: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """`column[spans(starts, lengths)]`, without an index for each token."""
    parts = [column[start : start + length] for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)]
    return torch.cat(parts) if parts else column[:0].clone()


def _lengths_of(rows: Rows) -> Tensor:
    return torch.tensor([len(array) for array in rows.arrays], dtype=torch.int64)


class Extra(NamedTuple):
    """Arrays of any length. They may be shared with others, and are never written to."""

    of_responses: Sequence[np.ndarray]
    of_prompts: Sequence[np.ndarray] = ()  # empty, or one for each prompt

    def select(self, samples: Tensor, groups: Tensor) -> "Extra":
        of_prompts = [self.of_prompts[group] for group in groups.tolist()] if self.of_prompts else []
        return Extra([self.of_responses[sample] for sample in samples.tolist()], of_prompts)


class Column:
    """A named tensor of a batch."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


class SampleColumn(Column):
    def __get__(self, batch: "Batch", owner: type) -> Tensor:
        return batch.samples[self.name]


class TokenColumn(Column):
    def __get__(self, batch: "Batch", owner: type) -> Tensor:
        return batch.column(self.name)


@dataclass(frozen=True, eq=False)
class Batch:
    """G prompts, N samples (responses) and T response tokens. The samples of a group are adjacent.

    Batches are never changed in place. Columns other than the named ones are read as `batch.tokens["name"]`.

    Internal: on the driver, the built-in step keeps its token columns in `deferred`, and not in `tokens`. Reading one
    of them builds it anew for the whole batch, so the step reads them in `slices`. A rank and a user's function only
    ever get a batch that has been `joined`.

    Internal: `extras` hold what has no fixed size for each token, or covers the prompts too (see `extras.py`). They
    follow their samples like columns, and `keep` knows them by name.
    """

    prompt_ids: Tensor  # [all prompt tokens]
    prompt_lengths: Tensor  # [G]
    samples: TensorDict  # [N]
    tokens: TensorDict  # [T]
    pictures: tuple[tuple[EncodedImage, ...], ...] = ()  # the images of each prompt; empty if no prompt has any
    deferred: Mapping[str, Deferred] = field(default_factory=dict)
    extras: Mapping[str, Extra] = field(default_factory=dict)
    reply_pictures: tuple[tuple[EncodedImage, ...], ...] = ()  # the images within each response; empty if none has any

    ids = SampleColumn()  # the sample's place in the batch that it was created in; it survives every selection
    groups = SampleColumn()  # index of its prompt
    lengths = SampleColumn()
    scores = SampleColumn()

    response_ids = TokenColumn()
    mask = TokenColumn()  # true on the tokens that are trained
    rollout_log_probs = TokenColumn()  # NaN where the engine was not asked
    old_log_probs = TokenColumn()
    ref_log_probs = TokenColumn()
    values = TokenColumn()
    rewards = TokenColumn()
    advantages = TokenColumn()
    returns = TokenColumn()
    loss_weights = TokenColumn()  # the loss of a mini-batch is the sum of token losses times these

    @classmethod
    def from_lists(
        cls,
        prompts: Sequence[Sequence[int] | np.ndarray],
        groups: Sequence[int],
        responses: Sequence[Sequence[int] | np.ndarray],
    ) -> Self:
        """`responses[i]` answers `prompts[groups[i]]`."""
        return cls.deferred_from_lists(prompts, groups, responses).joined()

    @classmethod
    def deferred_from_lists(
        cls,
        prompts: Sequence[Sequence[int] | np.ndarray],
        groups: Sequence[int],
        responses: Sequence[Sequence[int] | np.ndarray],
    ) -> Self:
        """Internal: like `from_lists`, but the batch refers to the responses' arrays, and does not copy them."""
        prompt_rows = Rows([np.asarray(prompt) for prompt in prompts], np.int32)
        response_rows = Rows([np.asarray(response) for response in responses], np.int32)
        lengths = _lengths_of(response_rows)
        samples = {"ids": torch.arange(len(groups)), "groups": torch.tensor(groups).long(), "lengths": lengths}
        return cls(
            prompt_ids=torch.from_numpy(prompt_rows.concatenated()),
            prompt_lengths=_lengths_of(prompt_rows),
            samples=TensorDict(samples, [len(groups)]),
            tokens=TensorDict({}, [int(lengths.sum())]),
            deferred={"response_ids": response_rows, "mask": Rows.filled(lengths.tolist(), True, np.bool_)},
        )

    def __len__(self) -> int:
        return self.samples.batch_size[0]

    def __contains__(self, column: str) -> bool:
        return column in self.deferred or column in self.tokens or column in self.samples

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.__dataclass_fields__}  # without the cached properties
        state["deferred"] = {name: column.for_sending() for name, column in self.deferred.items()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The receiver does the work of joining the deferred columns."""
        self.__dict__.update(type(self)(**state).joined().__dict__)

    @property
    def num_groups(self) -> int:
        return len(self.prompt_lengths)

    @property
    def num_tokens(self) -> int:
        return self.tokens.batch_size[0]

    @cached_property
    def offsets(self) -> Tensor:
        """[N + 1]: where each response starts."""
        return offsets_of(self.lengths)

    @cached_property
    def sample_of_token(self) -> Tensor:
        """[T]"""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def policy_lengths(self) -> Tensor:
        """[N]: trained tokens per sample. A sample with none counts in no baseline and no denominator."""
        return torch.tensor([np.count_nonzero(mask) for mask in self.rows("mask").arrays], dtype=torch.int64)

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        """[T] to [N], over the trained tokens."""
        masked = self.masked(per_token)
        return masked.new_zeros(len(self)).index_add_(0, self.sample_of_token, masked)

    def spread(self, per_sample: Tensor) -> Tensor:
        """[N] to [T], zero on the tokens that are not trained."""
        return self.masked(per_sample.index_select(0, self.sample_of_token))

    def masked(self, per_token: Tensor) -> Tensor:
        """Internal: [T], zero on the tokens that are not trained. It may be `per_token` itself."""
        if self._trains_all and per_token.is_floating_point():
            return per_token
        return torch.where(self.mask, per_token, 0)

    def trained(self, per_token: Tensor) -> Tensor:
        """Internal: the entries of the trained tokens. It may be `per_token` itself."""
        return per_token if self._trains_all else per_token[self.mask]

    @cached_property
    def _trains_all(self) -> bool:
        return torch.equal(self.policy_lengths, self.lengths)

    def per_token_columns(self) -> dict[str, Tensor]:
        """Every column as [T]: a sample's value is repeated on each of its tokens.

        `groups` is left out, because each selection numbers the groups anew.
        """
        samples = self.samples.exclude("groups")
        repeated = {name: column[self.sample_of_token] for name, column in samples.items()}
        return repeated | dict(self.joined().tokens.items())

    def prompts(self) -> tuple[Tensor, ...]:
        return self.prompt_ids.split(self.prompt_lengths.tolist())

    def split(self, per_token: Tensor) -> tuple[Tensor, ...]:
        """[T] to one tensor per sample."""
        return per_token.split(self.lengths.tolist())

    def token_indices(self, samples: Tensor) -> Tensor:
        return spans(self.offsets[samples], self.lengths[samples])

    def with_samples(self, **columns: Tensor) -> Self:
        return replace(self, samples=self.samples.clone(recurse=False).update(columns))

    def with_tokens(self, **columns: Tensor | Deferred) -> Self:
        """A batch without deferred columns gets none: they are joined at once."""
        tensors = {name: column for name, column in columns.items() if not isinstance(column, Deferred)}
        deferred = {name: column for name, column in columns.items() if isinstance(column, Deferred)}
        rest = self.without(*columns)
        result = replace(rest, tokens=rest.tokens.update(tensors), deferred={**rest.deferred, **deferred})
        return result if self.deferred else result.joined()

    def with_pictures(self, pictures: Sequence[tuple[EncodedImage, ...]]) -> Self:
        return replace(self, pictures=tuple(pictures) if any(pictures) else ())

    def with_reply_pictures(self, pictures: Sequence[tuple[EncodedImage, ...]]) -> Self:
        return replace(self, reply_pictures=tuple(pictures) if any(pictures) else ())

    def with_extra(self, name: str, of_responses: Sequence[np.ndarray], of_prompts: Sequence[np.ndarray] = ()) -> Self:
        """Internal."""
        return replace(self, extras={**self.extras, name: Extra(of_responses, of_prompts)})

    def without(self, *token_columns: str) -> Self:
        deferred = {name: column for name, column in self.deferred.items() if name not in token_columns}
        return replace(self, tokens=self.tokens.exclude(*token_columns), deferred=deferred)

    def keep(self, columns: Iterable[str]) -> Self:
        """Only the token ids, the mask, and those of `columns` that exist."""
        names = ("ids", "groups", "lengths", "response_ids", "mask", *columns)
        return replace(
            self,
            samples=self.samples.select(*names, strict=False),
            tokens=self.tokens.select(*names, strict=False),
            deferred={name: column for name, column in self.deferred.items() if name in names},
            extras={name: extra for name, extra in self.extras.items() if name in names},
        )

    def select(self, samples: Tensor | Sequence[int]) -> Self:
        """A copy of these samples (indices or a boolean mask) and of the prompts that they use."""
        index = torch.as_tensor(samples)
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index.long()

        used_groups, new_groups = self.groups[index].unique_consecutive(return_inverse=True)
        prompt_starts = self._prompt_offsets[used_groups]
        prompt_lengths = self.prompt_lengths[used_groups]
        images = [self.pictures[group] for group in used_groups.tolist()] if self.pictures else []
        in_replies = [self.reply_pictures[sample] for sample in index.tolist()] if self.reply_pictures else []

        starts = self.offsets[index]
        lengths = self.lengths[index]
        sample_columns = {name: column[index] for name, column in self.samples.items()} | {"groups": new_groups}
        token_columns = {name: _copy_of_spans(column, starts, lengths) for name, column in self.tokens.items()}
        return type(self)(
            prompt_ids=_copy_of_spans(self.prompt_ids, prompt_starts, prompt_lengths),
            prompt_lengths=prompt_lengths,
            samples=TensorDict(sample_columns, [len(index)]),
            tokens=TensorDict(token_columns, [int(lengths.sum())]),
            deferred={name: column.select(index) for name, column in self.deferred.items()},
            extras={name: extra.select(index, used_groups) for name, extra in self.extras.items()},
            reply_pictures=tuple(in_replies) if any(in_replies) else (),
        ).with_pictures(images)

    @cached_property
    def _prompt_offsets(self) -> Tensor:
        return offsets_of(self.prompt_lengths)

    # The rest is internal: it lets the driver work on a large batch with little memory.

    def column(self, name: str) -> Tensor:
        """[T]: a token column, deferred or not."""
        return self.deferred[name].tensor(self) if name in self.deferred else self.tokens[name]

    def joined(self) -> Self:
        """With every token column in `tokens`."""
        if not self.deferred:
            return self
        plain = replace(self, tokens=self.tokens.clone(recurse=False), deferred={})
        for name in sorted(self.deferred, key=lambda name: name != "mask"):  # other columns may be laid out by the mask
            plain.tokens[name] = self.deferred[name].tensor(plain)
        return plain

    def rows(self, name: str) -> Rows:
        """A token column as one array per response."""
        column = self.deferred.get(name)
        return column if isinstance(column, Rows) else self.rows_of(self.column(name))

    def rows_of(self, per_token: Tensor) -> Rows:
        """[T] as one view per response."""
        return Rows.views(per_token.detach().cpu().numpy(), self.offsets.tolist())

    def parts(self, min_tokens: int, min_groups: int = 1) -> Iterator[Self]:
        """Batches of whole groups that together are this one. Each but the last ends as soon as it has both minima."""
        groups = self.groups.tolist()
        offsets = self.offsets.tolist()
        first = 0
        for end in range(1, len(groups)):
            starts_group = groups[end] != groups[end - 1]
            is_enough = offsets[end] - offsets[first] >= min_tokens and groups[end] - groups[first] >= min_groups
            if starts_group and is_enough:
                yield self.select(torch.arange(first, end))
                first = end
        yield self.select(torch.arange(first, len(groups)))

    def slices(self, *columns: str) -> Iterator[Self]:
        """Small, joined `parts`, with only what `keep` leaves of the columns."""
        for part in self.keep(columns).parts(SLICE_TOKENS):
            yield part.joined()

    def compute_per_sample(self, function: Callable[[Self], Tensor], *columns: str) -> Tensor:
        """[N]: what `function` gives for each of the `slices`."""
        return torch.cat([function(part) for part in self.slices(*columns)])
