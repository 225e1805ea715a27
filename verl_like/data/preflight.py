"""What the model will really see of the rows, told before any model loads."""

import itertools
import logging
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from verl_like.data.chats import Chat
from verl_like.data.files import Record
from verl_like.data.parts import EARLIER_REASONING, REPLIES, Part, Survival, texts_of
from verl_like.data.tokenizer import Tokenizer
from verl_like.data.turns import Rendered
from verl_like.errors import InputError, printable

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 600  # of each trained or untrained stretch of the row that is printed
SHOWN_STRETCHES = 9
MOST_WARNINGS = 30  # each unknown role that the template drops has one
RENDERED_TAIL = 400  # a rendered prompt opens the assistant's turn within so many characters of its end

_OPENS_A_TURN = re.compile(
    r"<\|im_start\|>assistant|<\|start_header_id\|>assistant|<\|start\|>assistant|<\|assistant\|>|<\uff5cAssistant\uff5c>"
    r"|<start_of_turn>model|\[/INST\]"
)
_NAMES_THE_USER = re.compile(r"\b(User|USER|Human):")
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")


@dataclass
class Finding:
    first: str  # the file and the row
    rows: int = 0


class Preflight:
    def __init__(self, key: str, tokenizer: Tokenizer, render: Callable[[Chat], Rendered]) -> None:
        """`key` is the setting that names the files, and `render` is how their chats become text."""
        self._key = key
        self._tokenizer = tokenizer
        self._survival = Survival(render)
        self._findings: dict[str, Finding] = {}
        self._rows = 0

    def count_row(self) -> None:
        self._rows += 1

    def note(self, record: Record, problem: str) -> None:
        """Counts a row under `problem`, a sentence that continues "in 3 of 8 rows,"."""
        if problem not in self._findings:
            self._findings[problem] = Finding(str(record))
        self._findings[problem].rows += 1

    def forget(self, problem: str) -> None:
        self._findings.pop(problem, None)

    def check_chat(self, record: Record, chat: Chat, rendered: Rendered, answer: str = "") -> None:
        """`answer` is a text that is put after the rendered chat."""
        texts = texts_of(chat)
        try:
            lost = self._survival.lost_parts(chat, texts, rendered)
        except InputError as error:
            raise record.error(str(error)) from None
        for name in sorted(lost):
            self.note(record, _loss(name))
        self._check_special_tokens(record, chat, texts, answer)
        if answer and rendered.text.rstrip().endswith("<think>") and not _continues_reasoning(answer):
            self.note(record, "the template ends the prompt with <think>, and the answer does not go on from there.")
        questions = [part for part in texts if chat.messages[part.message or 0]["role"] == "user"]
        if questions and _is_rendered(questions[-1].text):
            self.note(
                record,
                "the prompt seems to be rendered already, and the chat template is applied to it again. If it is, set "
                "data.rendered_prompts=true. Scorers for such data often need reward.score_prompt=true as well.",
            )
        if any(message["role"] == "user" and not message["content"] for message in chat.messages):
            self.note(record, "a message of the user is empty.")
        system = record.columns.get("system")
        if isinstance(system, str) and system.strip() not in rendered.text:
            self.note(record, "the column 'system' is not shown to the model. Make it the chat's first message.")

    def _check_special_tokens(self, record: Record, chat: Chat, texts: list[Part], answer: str) -> None:
        find_token = self._tokenizer.template.turn_tokens.search
        live_texts = [answer] + [part.text for part in texts if part.name != REPLIES]
        live_texts += [str(message["tool_calls"]) for message in chat.messages if "tool_calls" in message]
        if chat.tools:
            live_texts.append(str(chat.tools))
        if any(map(find_token, live_texts)):
            self.note(
                record,
                "a message spells out a special token. The model sees the token itself, which may end the turn or "
                "open another.",
            )
        if any(find_token(part.text) for part in texts if part.name == REPLIES):
            self.note(record, "the reply of a tool spells out a special token. The model sees it as plain text.")

    def report(self) -> None:
        for problem, finding in itertools.islice(self._findings.items(), MOST_WARNINGS):
            message = f"{self._key}: in {finding.rows} of {self._rows} rows, {problem} The first is {finding.first}."
            log.warning("%s", printable(message))

    def preview(self, record: Record, ids: Sequence[int], trained: Sequence[bool]) -> str:
        """A row as the model sees it. One without trained tokens is a prompt, whose response will be trained."""
        stretches = []
        for is_trained, pairs in itertools.groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
            text = _shortened(self._tokenizer.decode([token for token, _ in pairs], special_tokens=True))
            stretches.append(f"⟦{text}⟧" if is_trained else text)
        if not any(trained):
            stretches.append("⟦the response⟧")
        if len(stretches) > SHOWN_STRETCHES:
            stretches[SHOWN_STRETCHES // 2 : -(SHOWN_STRETCHES // 2)] = [" [... more turns ...] "]
        # Indented, so that no text can pass for a line of the log.
        body = textwrap.indent(printable("".join(stretches)), "  | ", lambda line: True)
        return f"The model sees {printable(record)} like this, and is trained on what is in ⟦ ⟧:\n{body}"


def _loss(name: str) -> str:
    if name == EARLIER_REASONING:
        return f"the chat template drops {name}, as most do. To train on that reasoning, end a row with its turn."
    return f"the chat template drops or changes {name}. Change the rows, or set the model's custom_chat_template."


def _continues_reasoning(answer: str) -> bool:
    return "</think>" in answer and not answer.lstrip().startswith("<think>")


def _is_rendered(question: str) -> bool:
    tail = question[-RENDERED_TAIL:]
    if _OPENS_A_TURN.search(tail):
        return True
    if "Assistant:" not in tail and "ASSISTANT:" not in tail:  # far quicker than a pattern
        return False
    return bool(_NAMES_THE_USER.search(question))


def _shortened(text: str) -> str:
    text = _REPEATED_TOKEN.sub(lambda match: f"{match[1]}[x {len(match[0]) // len(match[1])}]", text)
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]} [... {len(text) - 2 * half} characters ...] {text[-half:]}"
