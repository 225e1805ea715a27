"""The settings under `trainer.v1`: whether generation and training wait for each other."""

from typing import Literal

from verl_like.config.section import Count, NonNegative, Section


class AsyncModeConfig(Section):
    num_warmup_batches: NonNegative | None = None
    """Batches of prompts in flight, besides the one that the next step needs. Unset: the planner decides."""


class StalenessConfig(Section):
    max_off_policy_threshold: Count | None = 8
    """A group is trained within this many steps, counting the one in which it started. Null is no bound."""


class ModeConfig(Section):
    trainer_mode: Literal["sync", "colocate_async", "separate_async"] = "sync"
    """`colocate_async` carries unfinished responses into the next step. `separate_async` generates on its own pool."""
    colocate_async: AsyncModeConfig = AsyncModeConfig()
    separate_async: AsyncModeConfig = AsyncModeConfig()
    sampler: StalenessConfig = StalenessConfig()

    @property
    def is_async(self) -> bool:
        return self.trainer_mode != "sync"

    @property
    def is_separate(self) -> bool:
        return self.trainer_mode == "separate_async"

    @property
    def warmup_batches(self) -> float | None:
        section = self.separate_async if self.is_separate else self.colocate_async
        return section.num_warmup_batches
