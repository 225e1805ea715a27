"""The ragged batch: flat token arrays and lengths, with no padding. A prompt is stored once for its whole group."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from verl_like.images import EncodedImage


def offsets_of(lengths: Tensor) -> Tensor:
    """[N] lengths to [N + 1] start offsets."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The indices `start, ..., start + length - 1` of every span, in one vector."""
    offsets = offsets_of(lengths)
    return torch.arange(int(offsets[-1])) + (starts - offsets[:-1]).repeat_interleave(lengths)


def _flat(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    ids = np.concatenate([np.asarray(row, dtype=np.int32) for row in rows]) if rows else np.empty(0, np.int32)
    return torch.from_numpy(ids), torch.tensor([len(row) for row in rows], dtype=torch.int64)


class Column:
    """A named tensor in one of the batch's two tables."""

    def __init__(self, table: str) -> None:
        self.table = table

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, batch: "Batch", owner: type) -> Tensor:
        return getattr(batch, self.table)[self.name]


@dataclass(frozen=True, eq=False)
class Batch:
    """G prompts, N samples (responses) and T response tokens. The samples of a group are adjacent.

    Batches are never changed in place. Columns other than the named ones are read as `batch.tokens["name"]`.
    """

    prompt_ids: Tensor  # [all prompt tokens]
    prompt_lengths: Tensor  # [G]
    samples: TensorDict  # [N]
    tokens: TensorDict  # [T]
    pictures: tuple[tuple[EncodedImage, ...], ...] = ()  # of each prompt; empty if no prompt has any

    ids = Column("samples")  # the sample's place in the batch that it was created in; it survives every selection
    groups = Column("samples")  # index of its prompt
    lengths = Column("samples")
    scores = Column("samples")

    response_ids = Column("tokens")
    mask = Column("tokens")  # true on the tokens that are trained
    rollout_log_probs = Column("tokens")  # NaN where the engine was not asked
    old_log_probs = Column("tokens")
    ref_log_probs = Column("tokens")
    values = Column("tokens")
    rewards = Column("tokens")
    advantages = Column("tokens")
    returns = Column("tokens")
    loss_weights = Column("tokens")  # the loss of a mini-batch is the sum of token losses times these

    @classmethod
    def from_lists(
        cls,
        prompts: Sequence[Sequence[int] | np.ndarray],
        groups: Sequence[int],
        responses: Sequence[Sequence[int] | np.ndarray],
    ) -> Self:
        """`responses[i]` answers `prompts[groups[i]]`."""
        response_ids, lengths = _flat(responses)
        samples = {"ids": torch.arange(len(groups)), "groups": torch.tensor(groups).long(), "lengths": lengths}
        tokens = {"response_ids": response_ids, "mask": torch.ones(len(response_ids), dtype=torch.bool)}
        return cls(*_flat(prompts), TensorDict(samples, [len(groups)]), TensorDict(tokens, [len(response_ids)]))

    def __len__(self) -> int:
        return self.samples.batch_size[0]

    def __contains__(self, column: str) -> bool:
        return column in self.tokens or column in self.samples

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # without the cached indices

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
        return torch.arange(len(self)).repeat_interleave(self.lengths)

    @cached_property
    def policy_lengths(self) -> Tensor:
        """[N]: trained tokens per sample. A sample with none counts in no baseline and no denominator."""
        return self.sum_per_sample(self.mask.long())

    def sum_per_sample(self, per_token: Tensor) -> Tensor:
        """[T] to [N], over the trained tokens."""
        masked = torch.where(self.mask, per_token, 0)
        return masked.new_zeros(len(self)).index_add_(0, self.sample_of_token, masked)

    def spread(self, per_sample: Tensor) -> Tensor:
        """[N] to [T], zero on the tokens that are not trained."""
        return torch.where(self.mask, per_sample[self.sample_of_token], 0)

    def per_token_columns(self) -> dict[str, Tensor]:
        """Every column as [T]: a sample's value is repeated on each of its tokens.

        `groups` is left out, because each selection numbers the groups anew.
        """
        samples = self.samples.exclude("groups")
        repeated = {name: column[self.sample_of_token] for name, column in samples.items()}
        return repeated | dict(self.tokens.items())

    def prompts(self) -> tuple[Tensor, ...]:
        return self.prompt_ids.split(self.prompt_lengths.tolist())

    def split(self, per_token: Tensor) -> tuple[Tensor, ...]:
        """[T] to one tensor per sample."""
        return per_token.split(self.lengths.tolist())

    def with_samples(self, **columns: Tensor) -> Self:
        return replace(self, samples=self.samples.clone(recurse=False).update(columns))

    def with_tokens(self, **columns: Tensor) -> Self:
        return replace(self, tokens=self.tokens.clone(recurse=False).update(columns))

    def with_pictures(self, pictures: Sequence[tuple[EncodedImage, ...]]) -> Self:
        return replace(self, pictures=tuple(pictures) if any(pictures) else ())

    def keep(self, columns: Iterable[str]) -> Self:
        """Only the token ids, the mask, and those of `columns` that exist."""
        names = ("ids", "groups", "lengths", "response_ids", "mask", *columns)
        samples, tokens = (table.select(*names, strict=False) for table in (self.samples, self.tokens))
        return replace(self, samples=samples, tokens=tokens)

    def token_indices(self, samples: Tensor) -> Tensor:
        return spans(self.offsets[samples], self.lengths[samples])

    def select(self, samples: Tensor | Sequence[int]) -> Self:
        """A copy of these samples (indices or a boolean mask) and of the prompts that they use."""
        index = torch.as_tensor(samples)
        index = index.nonzero()[:, 0] if index.dtype == torch.bool else index.long()
        used, groups = self.groups[index].unique_consecutive(return_inverse=True)
        lengths = self.prompt_lengths[used]
        prompt_ids = self.prompt_ids[spans(offsets_of(self.prompt_lengths)[used], lengths)]
        tokens = self.token_indices(index)
        picked_samples = {name: column[index] for name, column in self.samples.items()} | {"groups": groups}
        picked_tokens = {name: column[tokens] for name, column in self.tokens.items()}
        tables = TensorDict(picked_samples, [len(index)]), TensorDict(picked_tokens, [len(tokens)])
        pictures = [self.pictures[group] for group in used.tolist()] if self.pictures else []
        return type(self)(prompt_ids, lengths, *tables).with_pictures(pictures)
