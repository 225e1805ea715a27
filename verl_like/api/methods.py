"""The two ways to train: how each reads its settings, and its job."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from verl_like.config import Config, load_config
from verl_like.config.keys import Dialect
from verl_like.config.sft import SFT, load_sft_config
from verl_like.config.verl_keys import PPO


@dataclass(frozen=True)
class Method:
    dialect: Dialect
    load: Callable[[Mapping[str, Any]], Config]
    job: str  # `module:class`

    def job_class(self) -> Any:
        """It takes seconds to import, so settings are checked first."""
        return pkgutil.resolve_name(self.job)


REINFORCEMENT = Method(PPO, load_config, "verl_like.trainer.ppo_job:PpoJob")
SUPERVISED = Method(SFT, load_sft_config, "verl_like.trainer.sft:SftJob")
