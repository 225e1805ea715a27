"""What a reward function is shown of a response."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.rewards.outcome import TRAJECTORY, Attempt
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engine import Completion

# The arguments that a function can ask for besides verl's four and the row's columns. A batch function uses plurals.
BUILT_IN_ARGUMENTS = ("prompt", "prompts", "prompt_str", "prompt_strs", "row", "rows", "completion_ids")


@dataclass
class Attempts:
    config: Config
    tokenizer: Tokenizer
    function: RewardPool | None

    def of(self, prompt: Prompt, completion: Completion) -> Attempt:
        ids = self._without_stop_token(completion)
        text = self._decoded(ids)
        added: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}
        if isinstance(completion, Episode):
            model_text = "".join(map(self._model_text, (*completion.earlier, completion)))
            added |= {"num_turns": completion.num_turns, "model_text": model_text}
            added |= completion.extra_fields
            if not self.config.reward.score_observations:
                text = model_text
        added |= {"finish_reason": completion.finish_reason, "response_length": len(completion.token_ids)}
        return Attempt(
            origin=str(prompt.record),
            data_source=prompt.data_source,
            solution_str=text,
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info | added,
            row=self._further_arguments(prompt, completion, text),
        )

    def _model_text(self, sequence: Episode) -> str:
        ids = self._without_stop_token(sequence)
        return self._decoded(ids[sequence.mask[: len(ids)]])

    def _without_stop_token(self, completion: Completion) -> np.ndarray:
        ids = completion.token_ids
        if completion.finish_reason == "stop" and len(ids) and int(ids[-1]) in self.tokenizer.stop_ids:
            return ids[:-1]
        return ids

    def _decoded(self, ids: np.ndarray) -> str:
        return self.tokenizer.decode(ids.tolist(), special_tokens=not self.config.reward.skip_special_tokens)

    def _further_arguments(self, prompt: Prompt, completion: Completion, text: str) -> dict[str, Any]:
        """Only what is asked for: it travels to the scoring processes, and into dumps."""
        if self.function is None:
            return {}
        needs = self.function.needs
        arguments = self._trl_arguments(prompt, completion, text) if needs.style == "trl" else {}
        names = {*needs.required, *needs.optional}
        if self.config.reward.score_prompt:
            names.add("prompt_str")
        for name in sorted(names - arguments.keys()):
            arguments[name] = self._argument(name, prompt, completion)
        return arguments

    def _argument(self, name: str, prompt: Prompt, completion: Completion) -> Any:
        if name in ("prompt", "prompts"):
            return prompt.content
        if name in ("prompt_str", "prompt_strs"):
            ids = completion.prompt_ids if isinstance(completion, Episode) else prompt.ids
            return self.tokenizer.decode(ids.tolist(), special_tokens=True)
        if name in ("row", "rows"):
            return prompt.record.columns
        if name == TRAJECTORY:
            return _trajectory(prompt, completion)
        if name == "completion_ids":
            return completion.token_ids.tolist()
        return prompt.record.columns.get(name)

    def _trl_arguments(self, prompt: Prompt, completion: Completion, text: str) -> dict[str, Any]:
        arguments = {"ground_truth": prompt.ground_truth}
        for name, value in prompt.record.columns.items():
            if name != self.config.data.prompt_key:
                arguments[name] = value
        arguments["prompts"] = prompt.content
        arguments["completions"] = text if isinstance(prompt.content, str) else self._turns(completion, text)
        arguments["completion_ids"] = completion.token_ids.tolist()
        return arguments

    def _turns(self, completion: Completion, text: str) -> Messages:
        if not isinstance(completion, Episode) or not completion.messages:
            return [{"role": "assistant", "content": text}]
        if self.config.reward.score_observations:
            return completion.messages
        return [message for message in completion.messages if message["role"] == "assistant"]


def _trajectory(prompt: Prompt, completion: Completion) -> dict[str, Any]:
    """For a reward manager class."""
    episode = completion if isinstance(completion, Episode) else None
    return {
        "uid": str(prompt.record),
        "prompt_ids": (episode.prompt_ids if episode else prompt.ids).tolist(),
        "response_ids": completion.token_ids.tolist(),
        "response_mask": episode.mask.tolist() if episode else [True] * len(completion.token_ids),
        "columns": prompt.record.columns | {"raw_prompt": prompt.content},
        "extra_fields": episode.extra_fields if episode else {},
    }
