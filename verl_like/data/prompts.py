"""The prompts of reinforcement learning."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.config.data import DataConfig
from verl_like.data.custom import records_of
from verl_like.data.files import Record
from verl_like.data.images import grown_tokens, take_pictures, with_images
from verl_like.data.rows import Rows, checked_messages, checked_text
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.images import EncodedImage, PromptImages

ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
DEFAULT_SOURCE = "default"
ENCODED_AT_ONCE = 256

ToolsFor = Callable[[Record, bool], list[dict[str, Any]]]  # a row, and whether it is a chat


@dataclass(frozen=True)
class Prompt:
    record: Record
    content: str | Messages
    ids: np.ndarray
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    images: PromptImages | None = None


def no_agents(record: Record, is_chat: bool) -> list[dict[str, Any]]:
    if (name := record.columns.get("agent_name")) not in (None, "", "single_turn_agent", "tool_agent"):
        raise record.error(f"its agent_name {name!r} needs actor_rollout_ref.rollout.agent.agent_loop_config_path.")
    return []


class Prompts(Rows[Prompt]):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str, tools_for: ToolsFor = no_agents) -> None:
        super().__init__(config, tokenizer, split, "max_prompt_length")
        self._tools_for = tools_for
        self.examples: dict[tuple[str, bool], Record] = {}  # a row for each data source, with and without an answer
        answers = (config.answer_key,) if config.answer_key else ANSWER_COLUMNS
        known = (config.reward_fn_key, config.image_key, "reward_model", "extra_info", "tools", "agent_name", *answers)
        records = records_of(config, tokenizer, split, config.prompt_key, known)
        while chunk := [self._with_content(record) for record in itertools.islice(records, ENCODED_AT_ONCE)]:
            texts = [self._text(record, content) for record, content, _ in chunk]
            encoded = tokenizer.encode(texts, [not isinstance(content, str) for _, content, _ in chunk])
            for (record, content, pictures), ids in zip(chunk, encoded, strict=True):
                self._add(record, content, pictures, record.columns.get("raw_prompt_ids") or ids)
        self._close()

    def _add(self, record: Record, content: str | Messages, pictures: tuple[EncodedImage, ...], ids: list[int]) -> None:
        if not ids:
            raise record.error("the prompt is empty.")
        grown = grown_tokens(record, ids, pictures, self._tokenizer)
        if (cut := self._fitted(record, ids, grown)) is None:
            return
        ids, images = with_images(cut(ids), pictures, grown, self._tokenizer)
        if images and images.collapsed_ids[-1] == ids[-1] == self._tokenizer.image_id:
            raise record.error("the prompt, as it was cut, ends within an image.")
        source = record.columns.get(self._config.reward_fn_key)
        source = DEFAULT_SOURCE if source in (None, "") else str(source)
        truth, extra_info = self._ground_truth(record), record.mapping("extra_info")
        prompt = Prompt(record, content, np.array(ids, np.int32), source, truth, extra_info, images)
        self._keep(prompt, record, len(ids), len(pictures))
        self.examples.setdefault((source, truth not in (None, "")), record)

    def _with_content(self, record: Record) -> tuple[Record, str | Messages, tuple[EncodedImage, ...]]:
        key = self._config.prompt_key
        content = record.columns[key]
        if not isinstance(content, str):
            content = checked_messages(record, key)
        elif not content.strip():
            raise record.error(f"the column {key!r} is empty.")
        elif self._config.plain_prompts == "user":
            content = [{"role": "user", "content": content}]
        return take_pictures(record, content, self._config, self._tokenizer)

    def _text(self, record: Record, content: str | Messages) -> str:
        tools = self._tools_for(record, not isinstance(content, str)) or record.columns.get("tools")
        if not isinstance(content, str):
            with record.blamed():
                content = self._tokenizer.render(content, True, **{"tools": tools} if tools else {})
        return checked_text(record, content)

    def _ground_truth(self, record: Record) -> Any:
        if key := self._config.answer_key:
            if key not in record.columns:
                raise record.error(f"there is no column {key!r} (data.answer_key).")
            return record.columns[key]
        found = (record.mapping("reward_model").get("ground_truth"), *map(record.columns.get, ANSWER_COLUMNS))
        return next((value for value in found if value is not None), None)
