"""The tokens with which a model ends its turns, as its chat template has them."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from verl_like.data.template import CALL_ID, MARK, NEXT_MARK, QUESTION, ChatTemplate, Message


def marked_call(call: dict[str, Any]) -> dict[str, Any]:
    """The same call with marks for arguments. There are two, to show what a template writes between arguments."""
    arguments = {"a": MARK, "b": MARK}
    if "function" in call:
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"arguments": arguments}


CALL = marked_call({"id": CALL_ID, "type": "function", "function": {"name": "f"}})
PLAIN_TURN = {"role": "assistant", "content": MARK}
CALLING_TURN = {"role": "assistant", "content": "", "tool_calls": [CALL]}
REASONING_TURN = PLAIN_TURN | {"reasoning_content": MARK, "thinking": MARK}


class Terminators:
    """A terminator depends on whether the turn calls a tool, and on the role of the next message, if there is one.

    Most templates close each turn, as with `<|im_end|>`. GLM's closes none: there the model ends its turn by writing
    the token that opens the next one.
    """

    def __init__(self, template: ChatTemplate, declared: Collection[str]) -> None:
        """`declared` are the stop tokens that the model's own files list."""
        self._template = template
        self._declared = set(declared)
        self._glues: dict[tuple[bool, str | None], str] = {}
        self._terminators: dict[tuple[bool, str | None], str] = {}

    def of(self, calls: bool, next_role: str | None) -> str:
        """Empty if the template writes none."""
        if (calls, next_role) not in self._terminators:
            self._terminators[calls, next_role] = self._find(calls, next_role)
        return self._terminators[calls, next_role]

    def glue(self, calls: bool, next_role: str | None) -> str:
        """What the template writes between the end of a turn's content and the next message's content."""
        if (calls, next_role) not in self._glues:
            self._glues[calls, next_role] = self._render_glue(calls, next_role)
        return self._glues[calls, next_role]

    def that_stop(self) -> set[str]:
        """Those at which generation must stop. gpt-oss's `<|end|>` is none of them, since it also ends reasoning."""
        terminators = {self.of(False, "user"), self.of(False, None), self.of(True, "tool"), self.of(True, None)}
        return terminators - self._inner_tokens - {""}

    def _find(self, calls: bool, next_role: str | None) -> str:
        tokens = self._template.control_tokens.findall(self.glue(calls, next_role))
        preferred = set(self._declared)
        if calls or next_role != "user":
            preferred.add(self.of(False, "user"))
        for token in tokens:
            if token in preferred:
                return token
        if next_role not in (None, "user", "tool"):  # no model ends its turn by opening one of these
            return ""
        outer_tokens = [token for token in tokens if token not in self._inner_tokens]
        closing_tokens = [token for token in outer_tokens if token in self.glue(calls, None)]
        candidates = closing_tokens or (outer_tokens if calls else tokens)
        return candidates[0] if candidates else ""

    def _render_glue(self, calls: bool, next_role: str | None) -> str:
        following: list[Message] = []
        if next_role == "tool":
            following = [{"role": "tool", "content": NEXT_MARK, "name": "f", "tool_call_id": CALL_ID}]
        elif next_role:
            following = [{"role": next_role, "content": NEXT_MARK}]
        text = self._template.try_render([QUESTION, CALLING_TURN if calls else PLAIN_TURN, *following])
        if MARK in text:
            return text.rpartition(MARK)[2].partition(NEXT_MARK)[0]
        if calls:  # the template does not show a call's arguments
            return self.glue(False, next_role)
        if next_role not in (None, "user"):  # it refuses this order of roles in so short a chat
            return self.glue(False, "user")
        return ""

    @cached_property
    def _inner_tokens(self) -> set[str]:
        """The control tokens that occur in the middle of a turn."""
        tokens: set[str] = set()
        for turn in (REASONING_TURN, CALLING_TURN, CALLING_TURN | {"tool_calls": [CALL, CALL]}):
            text = self._template.try_render([QUESTION, turn])
            middle = text.partition(MARK)[2].rpartition(MARK)[0]
            tokens.update(self._template.control_tokens.findall(middle))
        return tokens
