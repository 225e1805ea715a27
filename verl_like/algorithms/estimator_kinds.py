"""How an estimator is run on a step's batch. The less of the batch it needs at once, the less the driver holds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from verl_like.algorithms.moments import Moments
from verl_like.algorithms.returns import Whitening, by_response
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.deferred import Computed, PerResponse, RowWriter
from verl_like.errors import RunError

TokenFunction = Callable[[Batch, AlgorithmConfig], tuple[Tensor, Tensor]]  # gives advantages and returns, both [T]


@dataclass(frozen=True)
class Estimate:
    """A batch with `advantages` and `returns`, and statistics over its trained tokens.

    Where that costs little, the batch also says for each sample whether it `has_advantage`.
    """

    batch: Batch
    advantages: Moments = field(default_factory=Moments)
    returns: Moments = field(default_factory=Moments)
    values: Moments = field(default_factory=Moments)  # these two are empty without a critic
    value_errors: Moments = field(default_factory=Moments)

    @classmethod
    def of(cls, batch: Batch) -> "Estimate":
        estimate = cls(batch)
        for part in batch.slices("advantages", "returns", "values"):
            estimate.add(part, part.advantages, part.returns)
        return estimate

    def add(self, part: Batch, advantages: Tensor, returns: Tensor) -> None:
        self.advantages.add(part.trained(advantages))
        self.returns.add(part.trained(returns))
        if "values" in part:
            self.values.add(part.trained(part.values))
            self.value_errors.add(part.trained(returns - part.values))


@dataclass(frozen=True)
class OfWholeResponses:
    """It gives one advantage for each response, which also stands in for the return."""

    function: Callable[[Batch, AlgorithmConfig], Tensor]
    whitened: bool = False

    def estimate(self, batch: Batch, config: AlgorithmConfig) -> Estimate:
        advantages = self.function(batch, config)
        if self.whitened:  # over the tokens, so a long response counts for more
            parts = batch.with_samples(unwhitened=advantages).slices("unwhitened")
            moments = Moments(part.samples["unwhitened"].repeat_interleave(part.policy_lengths) for part in parts)
            advantages = Whitening(moments)(advantages)
        column = PerResponse(advantages.float(), Batch.spread)
        batch = batch.with_tokens(advantages=column, returns=column)
        return Estimate.of(batch.with_samples(has_advantage=column.values != 0))


@dataclass(frozen=True)
class AlongEachResponse:
    """It reads these token `columns` of one response at a time, and its advantages are whitened over the step.

    The driver runs it once, for the whitening, and keeps no token of the result. Each rank runs it again on its part.
    """

    function: TokenFunction
    columns: tuple[str, ...]

    def estimate(self, batch: Batch, config: AlgorithmConfig) -> Estimate:
        unwhitened = Estimate(batch)
        extremes = []  # each response's lowest and highest advantage
        for part in batch.slices("values", *self.columns):
            advantages, returns = self.function(part, config)
            unwhitened.add(part, advantages, returns)
            for response in by_response(part, part.trained(advantages)):
                extremes.append((response.min(), response.max()) if len(response) else (0.0, 0.0))
        whitening = Whitening(unwhitened.advantages)
        has_advantage = (whitening(torch.tensor(extremes, dtype=torch.float64)).float() != 0).any(dim=1)

        inputs = {name: batch.deferred.get(name) or batch.rows(name) for name in ("mask", *self.columns)}
        batch = batch.with_samples(has_advantage=has_advantage).with_tokens(
            advantages=Computed(partial(self._advantages, config, whitening), inputs),
            returns=Computed(partial(self._returns, config), inputs),
        )
        moments = unwhitened.advantages.rescaled(whitening.origin, whitening.scale)
        return replace(unwhitened, batch=batch, advantages=moments)

    def _advantages(self, config: AlgorithmConfig, whitening: Whitening, batch: Batch) -> Tensor:
        advantages, _ = self.function(batch, config)
        return batch.masked(whitening(advantages)).float()

    def _returns(self, config: AlgorithmConfig, batch: Batch) -> Tensor:
        _, returns = self.function(batch, config)
        return returns.float()


@dataclass(frozen=True)
class WithinEachGroup:
    """It reads these `columns` of one group at a time. Ranks may get parts of a group, so the driver runs it."""

    function: TokenFunction
    columns: tuple[str, ...]

    def estimate(self, batch: Batch, config: AlgorithmConfig) -> Estimate:
        all_advantages = RowWriter(batch.offsets)
        all_returns = RowWriter(batch.offsets)
        for part in batch.slices(*self.columns):
            advantages, returns = self.function(part, config)
            all_advantages.append(part.masked(advantages))
            all_returns.append(returns)
        return Estimate.of(batch.with_tokens(advantages=all_advantages.rows(), returns=all_returns.rows()))


@dataclass(frozen=True)
class UsersEstimator:
    """It sees the whole step, with every column. Where it gives no returns, the advantages stand in for them."""

    function: Callable[[Batch, AlgorithmConfig], Tensor | tuple[Tensor, Tensor]]

    def estimate(self, batch: Batch, config: AlgorithmConfig) -> Estimate:
        whole = batch.joined()
        result = self.function(whole, config)
        advantages, returns = result if isinstance(result, tuple) else (result, result)
        if any(getattr(column, "shape", None) != (batch.num_tokens,) for column in (advantages, returns)):
            raise RunError(
                f"algorithm.adv_estimator={config.adv_estimator} must give one value per token; see batch.spread."
            )
        advantage_rows = batch.rows_of(whole.masked(advantages).float())
        return Estimate.of(batch.with_tokens(advantages=advantage_rows, returns=batch.rows_of(returns.float())))


Estimator = OfWholeResponses | AlongEachResponse | WithinEachGroup | UsersEstimator
