"""The prompts of reinforcement learning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from verl_like.config.data import DataConfig
from verl_like.data import chats
from verl_like.data.chats import Chat, chat_of, read_chat
from verl_like.data.custom import records_of
from verl_like.data.embedded import chat_in
from verl_like.data.files import Record, is_null
from verl_like.data.images import grown_tokens, take_images, with_images
from verl_like.data.lengths import Abridged
from verl_like.data.rows import Rows
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.data.turns import Rendered
from verl_like.images import EncodedImage, PromptImages

ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
DEFAULT_SOURCE = "default"
ROWS_AT_ONCE = 256  # the tokenizer takes several texts in parallel
CHARACTERS_AT_ONCE = 2**21
SPELLINGS_OF_NULL = ("nan", "NaN", "<NA>", "#N/A", "null", "NULL")
NO_GROUND_TRUTH = "there is no ground truth, though other rows have one."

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


@dataclass(frozen=True)
class _Draft:
    """A prompt that is rendered, and waits to be tokenised."""

    record: Record
    chat: Chat
    content: str | Messages  # a string is used as it is, and its chat has no messages
    images: tuple[EncodedImage, ...]
    text: str
    abridged: Abridged
    hides_tools: bool  # the row has tools of its own, which the prompt does not show


def no_agents(record: Record, is_chat: bool) -> list[dict[str, Any]]:
    name = record.columns.get("agent_name")
    if name not in (None, "", "single_turn_agent", "tool_agent"):
        raise record.error(f"its agent_name {name!r} needs actor_rollout_ref.rollout.agent.agent_loop_config_path.")
    return []


class Prompts(Rows[Prompt]):
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str, tools_for: ToolsFor = no_agents) -> None:
        self._tools_for = tools_for
        self.examples: dict[tuple[str, bool], Record] = {}  # a row for each data source, with and without an answer
        super().__init__(config, tokenizer, split, "max_prompt_length")

    def ids_from_column(self, prompt: Prompt, column: str) -> np.ndarray:
        """The row's ids if this column were its prompt. They are never cut, and show the same images."""
        record = prompt.record
        record.require(column)
        with record.blamed():
            cell = chat_in(record.columns[column])
        pictures = prompt.images.pictures if prompt.images else ()
        listed = [vars(picture) | {"image": picture.source} for picture in pictures]
        columns = record.columns | {column: cell, self._config.image_key: listed}
        draft = self._draft(replace(record, columns=columns), column)
        if draft.images != pictures:
            raise record.error(f"the column {column!r} must show the prompt's images, and no others.")
        (ids,) = self._tokenizer.encode([draft.text], [bool(draft.chat.messages)])
        grown = grown_tokens(record, ids, pictures, self._tokenizer)
        ids, _ = with_images(ids, pictures, grown, self._tokenizer)
        return np.array(ids, np.int32)

    def _read(self) -> None:
        config = self._config
        answers = (config.answer_key,) if config.answer_key else ANSWER_COLUMNS
        known = [config.reward_fn_key, config.image_key, config.video_key, "reward_model", "extra_info", "agent_name"]
        known += [*answers, *chats.COLUMNS]
        drafts: list[_Draft] = []
        characters = 0
        for record in records_of(config, self._tokenizer, self._split, [config.prompt_key], known):
            drafts.append(self._draft(record, config.prompt_key))
            characters += len(drafts[-1].text)
            if len(drafts) == ROWS_AT_ONCE or characters > CHARACTERS_AT_ONCE:
                self._add_all(drafts)
                drafts = []
                characters = 0
        if drafts:
            self._add_all(drafts)
        if not any(has_answer for _, has_answer in self.examples):
            self._preflight.forget(NO_GROUND_TRUTH)

    def _render(self, chat: Chat) -> Rendered:
        return Rendered(self._tokenizer.render(chat.messages, True, **chat.template_arguments))

    def _draft(self, record: Record, column: str) -> _Draft:
        chat, content = self._chat_and_content(record, column)
        row = take_images(record, content, self._config, self._tokenizer)
        agent_tools = self._tools_for(row.record, not isinstance(content, str))
        if isinstance(row.content, str):
            text = row.content
            hides_tools = bool(chat.tools)
        else:
            hides_tools = bool(agent_tools) and not _names_of(chat.tools) <= _names_of(agent_tools)
            chat = Chat(row.content, agent_tools or chat.tools, chat.options)
            with record.blamed():
                text = self._render(chat).text
        return _Draft(row.record, chat, row.content, row.images, text, self._abridged(record, text), hides_tools)

    def _chat_and_content(self, record: Record, column: str) -> tuple[Chat, str | Messages]:
        config = self._config
        cell = record.columns[column]
        if isinstance(cell, str):
            if not cell.strip():
                raise record.error(f"the column {column!r} is empty.")
            if config.plain_prompts == "raw" or config.rendered_prompts:
                return chat_of(record, []), cell
            chat = chat_of(record, [{"role": "user", "content": cell}])
        else:
            chat = read_chat(record, column)
        if config.rendered_prompts:
            return replace(chat, messages=[]), chats.rendered_text(record, chat.messages)
        return chat, chat.messages

    def _add_all(self, drafts: list[_Draft]) -> None:
        texts = [draft.abridged.text for draft in drafts]
        templated = [bool(draft.chat.messages) for draft in drafts]
        for draft, ids in zip(drafts, self._tokenizer.encode(texts, templated), strict=True):
            self._add(draft, draft.record.columns.get("raw_prompt_ids") or ids)

    def _add(self, draft: _Draft, ids: list[int]) -> None:
        record = draft.record
        if not ids:
            raise record.error("the prompt is empty.")
        grown = grown_tokens(record, ids, draft.images, self._tokenizer)
        cut = self._cut_to_fit(record, ids, grown, draft.abridged.left_out > 0)
        if cut is None:
            return
        ids, images = with_images(cut.applied_to(ids), draft.images, grown, self._tokenizer)
        if images and images.collapsed_ids[-1] == ids[-1] == self._tokenizer.image_id:
            raise record.error("the prompt, as it was cut, ends within an image.")
        source = self._data_source(record)
        truth = self._ground_truth(record)
        extra_info = record.mapping("extra_info")
        prompt = Prompt(record, draft.content, np.array(ids, np.int32), source, truth, extra_info, images)
        self._check(draft, truth)
        self._keep(prompt, record, ids, len(draft.images))
        self.examples.setdefault((source, not _is_missing(truth)), record)

    def _check(self, draft: _Draft, truth: Any) -> None:
        record = draft.record
        preflight = self._preflight
        preflight.count_row()
        if _is_missing(truth):
            preflight.note(record, NO_GROUND_TRUTH)
        elif isinstance(truth, str) and truth in SPELLINGS_OF_NULL:
            preflight.note(record, f"the ground truth is the text {truth!r}, which usually stands for a missing value.")
        if "raw_prompt_ids" in record.columns:  # a dataset class has rendered it
            return
        if draft.hides_tools:
            cause = "the tools of the agent loop take their place" if draft.chat.messages else "the prompt is a string"
            preflight.note(record, f"the row's tools are not shown to the model, since {cause}.")
        if not draft.chat.messages:
            return
        preflight.check_chat(record, draft.chat, Rendered(draft.text))
        if draft.chat.messages[-1]["role"] == "assistant":
            preflight.note(record, "the prompt ends with a turn of the assistant, so the model writes a second one.")

    def _data_source(self, record: Record) -> str:
        cell = record.columns.get(self._config.reward_fn_key)
        name = "" if cell is None else str(cell).strip()
        return name or DEFAULT_SOURCE

    def _ground_truth(self, record: Record) -> Any:
        key = self._config.answer_key
        if key and key not in record.columns:
            raise record.error(f"there is no column {key!r} (data.answer_key).")
        if key:
            candidates = [record.columns[key]]
        else:
            candidates = [record.mapping("reward_model").get("ground_truth"), *map(record.columns.get, ANSWER_COLUMNS)]
        given = [value for value in candidates if not is_null(value)]
        filled = [value for value in given if not _is_missing(value) and not _may_be_missing(value)]
        return next(iter(filled or given), None)


def _names_of(tools: list[Any]) -> set[str]:
    return {str(tool.get("function", tool).get("name")) for tool in tools}


def _may_be_missing(truth: Any) -> bool:
    """Such a value may also be meant, so it gives way only to a column that is filled."""
    if isinstance(truth, str):
        return truth in SPELLINGS_OF_NULL
    return isinstance(truth, list | dict) and not truth


def _is_missing(truth: Any) -> bool:
    return truth is None or (isinstance(truth, str) and not truth.strip())
