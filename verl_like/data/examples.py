"""The examples of supervised fine-tuning: token ids, and a mask of those that are trained."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from verl_like.config.sft import SftDataConfig
from verl_like.data import chats
from verl_like.data.chats import Chat, chat_of, read_chat, read_messages
from verl_like.data.custom import records_of
from verl_like.data.embedded import structure_in
from verl_like.data.files import Record, is_null
from verl_like.data.images import grown_tokens, take_images, with_images
from verl_like.data.rows import Rows
from verl_like.data.tokenizer import Tokenizer
from verl_like.data.turns import Rendered, Span, Turns
from verl_like.images import EncodedImage

log = logging.getLogger(__name__)

SHAREGPT_COLUMN = "conversations"
MANY_MESSAGES = 50
TRUTH_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    mask: np.ndarray
    images: tuple[EncodedImage, ...]


@dataclass(frozen=True)
class _Draft:
    """A row that is tokenised, before the length limit."""

    ids: list[int]
    mask: list[bool]
    images: tuple[EncodedImage, ...]
    is_abridged: bool
    chat: Chat | None = None  # what went through the template
    rendered: Rendered | None = None
    answer: str = ""  # of a pair


class Examples(Rows[Example]):
    _config: SftDataConfig

    def __init__(self, config: SftDataConfig, tokenizer: Tokenizer, split: str) -> None:
        self._turns = Turns(tokenizer)
        self._eos: str = tokenizer.backend.eos_token or ""
        self._emptied = 0
        super().__init__(config, tokenizer, split, "max_length")

    def _read(self) -> None:
        config = self._config
        layouts = self._layouts_by_column()
        known = (config.response_key, config.tools_key, config.enable_thinking_key, config.image_key, "completion")
        main_columns: dict[str, str] = {}  # by file, as its first row shows
        for record in records_of(config, self._tokenizer, self._split, list(layouts), (*known, *chats.COLUMNS)):
            if record.file not in main_columns:
                main_columns[record.file] = next(column for column in layouts if column in record.columns)
            column = main_columns[record.file]
            record.require(column)
            self._add(record, self._draft(record, layouts[column], column))
        if self._emptied:
            log.warning("%s: dropped %d rows of which truncation left nothing to train on.", self.key, self._emptied)

    def _layouts_by_column(self) -> dict[str, str]:
        """The column by which each allowed layout is known. Where a file has several, the first wins."""
        config = self._config
        candidates = [
            (config.messages_key, "chats"),
            (config.prompt_key, "pairs"),
            (SHAREGPT_COLUMN, "chats"),
            ("prompt", "completions"),
            ("text", "texts"),
        ]
        layouts: dict[str, str] = {}
        for column, layout in candidates:
            if config.layout in ("auto", layout):
                layouts.setdefault(column, layout)
        return layouts

    def _render(self, chat: Chat) -> Rendered:
        """A chat without a turn of the assistant is the question of a pair."""
        if chat.messages[-1]["role"] == "user" and len(chat.messages) == 1:
            return Rendered(self._tokenizer.render(chat.messages, True, **chat.template_arguments))
        return self._turns.render(chat)

    def _draft(self, record: Record, layout: str, column: str) -> _Draft:
        config = self._config
        if layout == "chats":
            return self._chat(record, read_chat(record, column, config.tools_key))
        if layout == "texts":
            return self._raw_pair(record, "", _text_at(record, column))
        response_column = "completion" if layout == "completions" else config.response_key
        if isinstance(record.columns[column], list | dict) and not config.prompt_dict_keys:
            return self._chat(record, self._continued_chat(record, column, response_column))
        prompt = _text_at(record, column, config.prompt_dict_keys)
        response = _text_at(record, response_column, config.response_dict_keys)
        if layout == "completions" or config.rendered_prompts:
            return self._raw_pair(record, prompt, response)
        return self._pair(record, prompt, response)

    def _continued_chat(self, record: Record, prompt_column: str, response_column: str) -> Chat:
        """The prompt is a chat, of which nothing is trained. The response is a text, or more messages."""
        chat = read_chat(record, prompt_column, self._config.tools_key)
        context = [message | {"weight": 0} for message in chat.messages]
        if not self._config.response_dict_keys and chats.holds_messages(record.columns.get(response_column)):
            response = read_messages(record, response_column)
        else:
            text = _text_at(record, response_column, self._config.response_dict_keys)
            response = [{"role": "assistant", "content": text}]
        return replace(chat, messages=context + response)

    def _chat(self, record: Record, chat: Chat) -> _Draft:
        if self._config.rendered_prompts:
            prompt = chats.rendered_text(record, chat.messages[:-1])
            return self._raw_pair(record, prompt, chats.rendered_text(record, chat.messages[-1:]))
        chat, images = self._prepared(record, chat)
        overlong = self._if_overlong(record, chat, images)
        if overlong:
            return overlong
        with record.blamed():
            rendered = self._turns.render(chat)
        if not rendered.trained:
            raise record.error("the chat has no turn of the assistant to train on.")
        return replace(self._tokenised(record, rendered, images), chat=chat, rendered=rendered)

    def _if_overlong(self, record: Record, chat: Chat, images: tuple[EncodedImage, ...]) -> _Draft | None:
        """Finding each turn takes a rendering of the whole chat. That is spared for one that will not be kept."""
        will_be_cut = self._config.truncation != "error" and not self._config.filter_overlong_prompts
        if len(chat.messages) < MANY_MESSAGES or will_be_cut:
            return None
        with record.blamed():
            text = self._tokenizer.render(chat.messages, False, **chat.template_arguments)
        draft = self._tokenised(record, Rendered(text), images)
        return draft if len(draft.ids) > self._limit else None

    def _pair(self, record: Record, question: str, answer: str) -> _Draft:
        """The answer does not go through the template, and is tokenised by itself."""
        chat = chat_of(record, [{"role": "user", "content": question}], self._config.tools_key)
        chat, images = self._prepared(record, chat)
        with record.blamed():
            prompt = self._render(chat).text
        texts = [self._abridged(record, prompt), self._abridged(record, answer + self._eos)]
        prompt_ids, answer_ids = self._tokenizer.encode([text.text for text in texts], [True, True])
        mask = [False] * len(prompt_ids) + [True] * len(answer_ids)
        is_abridged = any(text.left_out for text in texts)
        return _Draft(prompt_ids + answer_ids, mask, images, is_abridged, chat, Rendered(prompt), answer)

    def _raw_pair(self, record: Record, prompt: str, response: str) -> _Draft:
        """No template is applied."""
        row = take_images(record, prompt, self._config, self._tokenizer)
        assert isinstance(row.content, str)
        text = row.content + response.removesuffix(self._eos) + self._eos
        draft = self._tokenised(record, Rendered(text, {0: Span(len(row.content), len(text))}), row.images)
        bos = self._tokenizer.missing_bos(draft.ids)
        return replace(draft, ids=bos + draft.ids, mask=[False] * len(bos) + draft.mask)

    def _prepared(self, record: Record, chat: Chat) -> tuple[Chat, tuple[EncodedImage, ...]]:
        """The chat with placeholders for its images and with the row's `enable_thinking`, and those images."""
        row = take_images(record, chat.messages, self._config, self._tokenizer)
        assert not isinstance(row.content, str)
        return Chat(row.content, chat.tools, chat.options | self._thinking_option(record)), row.images

    def _thinking_option(self, record: Record) -> dict[str, bool]:
        column = self._config.enable_thinking_key
        cell = record.columns.get(column)
        if cell in (None, ""):
            return {}
        spelling = str(cell).strip().lower()  # a CSV file has it as text
        if spelling not in TRUTH_VALUES:
            raise record.error(f"the column {column!r} must be true or false, not {cell!r:.60}.")
        return {"enable_thinking": TRUTH_VALUES[spelling]}

    def _tokenised(self, record: Record, rendered: Rendered, images: tuple[EncodedImage, ...]) -> _Draft:
        abridged = self._abridged(record, rendered.text)
        tokens = self._tokenizer.encode_with_offsets(abridged.text)
        starts, ends = np.array(tokens.offsets).T
        mask = np.zeros(len(tokens.ids), bool)
        for span in rendered.trained.values():
            mask |= (ends > abridged.position_of(span.start)) & (starts < abridged.position_of(span.end))
        return _Draft(tokens.ids, mask.tolist(), images, abridged.left_out > 0)

    def _add(self, record: Record, draft: _Draft) -> None:
        grown = grown_tokens(record, draft.ids, draft.images, self._tokenizer)
        cut = self._cut_to_fit(record, draft.ids, grown, draft.is_abridged)
        if cut is None:
            return
        self._preflight.count_row()
        ids = cut.applied_to(draft.ids)
        mask = [False, *cut.applied_to(draft.mask)[1:]]  # nothing predicts the first token
        if not any(mask):
            self._emptied += 1
            return
        start = mask.index(True)
        if draft.images and self._tokenizer.image_id in ids[start:]:
            raise record.error("images must come before the first turn of the assistant.")
        if "completion" in record.columns and record.columns.get("label") in (False, "False", "false"):
            self._preflight.note(record, "the completion is trained, though its `label` marks it as a bad one.")
        if draft.chat and draft.rendered:
            self._preflight.check_chat(record, draft.chat, draft.rendered, draft.answer)
        prompt, _ = with_images(ids[:start], draft.images, grown, self._tokenizer)
        ids = prompt + ids[start:]
        mask = [False] * len(prompt) + mask[start:]
        example = Example(np.array(ids, np.int32), np.array(mask), draft.images)
        self._keep(example, record, ids, len(draft.images), mask)


def _text_at(record: Record, column: str, path: tuple[str, ...] = ()) -> str:
    value: Any = record.columns.get(column)
    for name in path:
        value = structure_in(value)
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, str | int | float) or is_null(value) or not str(value).strip():
        raise record.error(f"{'.'.join((column, *path))} must be a text, not {value!r:.60}.")
    return str(value)
