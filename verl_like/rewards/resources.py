"""What the run offers to the scoring processes, besides the reward's own settings."""

import os
from dataclasses import dataclass, field
from typing import Any

from verl_like.config import Config
from verl_like.errors import InputError, summary


@dataclass(frozen=True)
class TokenizerFiles:
    path: str
    key: str  # the setting, for messages
    trust_remote_code: bool = False

    def load(self) -> Any:
        """That imports transformers, which takes seconds, so it is done only for code that asks for it."""
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(
                os.path.expanduser(self.path), trust_remote_code=self.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{self.key}: the tokenizer cannot be loaded ({summary(error)}).") from None


@dataclass(frozen=True)
class JudgeAccess:
    address: str  # the router's `host:port`
    key: str = field(repr=False)
    tokenizer: TokenizerFiles | None = None

    def load_tokenizer(self) -> Any:
        return self.tokenizer.load() if self.tokenizer else None


@dataclass(frozen=True)
class Resources:
    judge: JudgeAccess | None = None
    # These two are for a reward manager class.
    policy_tokenizer: TokenizerFiles | None = None
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # of the whole run, as JSON


def resources_of(config: Config, policy_folder: str | None, judge: JudgeAccess | None) -> Resources:
    if not config.reward.reward_manager.is_users or not policy_folder:
        return Resources(judge)
    trusted = config.actor_rollout_ref.model.trust_remote_code or config.data.trust_remote_code
    tokenizer = TokenizerFiles(policy_folder, "actor_rollout_ref.model.path", trusted)
    return Resources(judge, tokenizer, config.model_dump(mode="json"))
