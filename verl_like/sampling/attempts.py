"""What a reward function is shown of a response."""

from dataclasses import dataclass, replace
from typing import Any

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import Tokenizer
from verl_like.rewards.outcome import Attempt, plain
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engine import Completion


@dataclass
class Attempts:
    config: Config
    tokenizer: Tokenizer
    function: RewardPool | None

    def __post_init__(self) -> None:
        self._stop_ids = frozenset(self.tokenizer.stop_ids)

    def of(self, prompt: Prompt, completion: Completion) -> Attempt:
        reward, ids = self.config.reward, completion.token_ids
        stopped = completion.finish_reason == "stop" and len(ids) and int(ids[-1]) in self._stop_ids
        said = ids[:-1] if stopped else ids
        text = self.tokenizer.decode(said.tolist(), special_tokens=not reward.skip_special_tokens)
        added: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}
        if isinstance(completion, Episode):
            own = self.tokenizer.decode(said[completion.mask[: len(said)]].tolist(), not reward.skip_special_tokens)
            added |= {"num_turns": completion.num_turns, "model_text": own} | plain(completion.extra_fields)
            text = text if reward.score_observations else own
        added |= {"finish_reason": completion.finish_reason, "response_length": len(ids)}
        attempt = Attempt(str(prompt.record), prompt.data_source, text, prompt.ground_truth, prompt.extra_info | added)
        if not self.function or self.function.style != "trl":
            return attempt
        answer = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
        columns = {name: value for name, value in prompt.record.columns.items() if name != self.config.data.prompt_key}
        given = {"prompts": prompt.content, "completions": answer, "completion_ids": ids.tolist()}
        return replace(attempt, row={"ground_truth": prompt.ground_truth} | columns | given)
