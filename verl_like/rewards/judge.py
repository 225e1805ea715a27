"""The `judge` argument of a reward function. Its class's public methods are part of the public interface."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from verl_like.errors import excerpt, summary
from verl_like.rewards.outcome import Outage
from verl_like.rewards.resources import JudgeAccess

Messages = list[dict[str, Any]]
ASKS_FOR_A_VERDICT = 3
LONGEST_VERDICT = 200  # characters of the last line
_MARKUP = re.compile(r"\\boxed|\\text|[*`#$\"'{}\[\]]")
_LABEL = re.compile(r"^(final )?(verdict|answer|score|rating|grade)\s*:", re.IGNORECASE)
_RATING = re.compile(r"(-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*(\d+(?:\.\d+)?))?")


class Judge:
    """Each method takes a text or a list of messages, and further fields of the request, such as `max_tokens`.

    If there is no usable answer it raises `Outage`. Let that pass: the trainer then leaves the response out.
    """

    def __init__(self, access: JudgeAccess, parameters: Mapping[str, Any]) -> None:
        self._access = access
        self._parameters = {"temperature": 0, **parameters}

    async def ask(self, prompt: str | Messages, **parameters: Any) -> str:
        """The judge's whole reply."""
        fields = {name: value for name, value in (self._parameters | parameters).items() if value is not None}
        choice = (await self._post(fields | {"messages": _as_messages(prompt)}))["choices"][0]
        if choice.get("finish_reason") == "length":
            raise Outage("the judge's reply was cut off at its limit of tokens")
        text = choice["message"].get("content")
        if not isinstance(text, str):
            raise Outage(f"the judge's reply has no text: {excerpt(str(choice), 300)}")
        return text

    async def choose(self, prompt: str | Messages, scores: Mapping[str, float], **parameters: Any) -> float:
        """The score of the verdict that the judge chooses among the keys of `scores`."""
        by_verdict = {_bare(verdict): float(score) for verdict, score in scores.items()}
        return await self._verdict(prompt, f"one of these: {', '.join(scores)}", by_verdict.get, parameters)

    async def rate(self, prompt: str | Messages, lowest: float = 0, highest: float = 10, **parameters: Any) -> float:
        """The judge's number from `lowest` to `highest`, scaled to lie between 0 and 1."""

        def read(verdict: str) -> float | None:
            rating = _RATING.fullmatch(verdict)
            if not rating or float(rating[2] or highest) != highest or not lowest <= float(rating[1]) <= highest:
                return None
            return (float(rating[1]) - lowest) / (highest - lowest)

        return await self._verdict(prompt, f"a number from {lowest:g} to {highest:g}", read, parameters)

    async def _verdict(
        self, prompt: str | Messages, form: str, read: Callable[[str], float | None], parameters: dict[str, Any]
    ) -> float:
        """Only a last line that is nothing but a verdict counts. A search would find `correct` in `not correct`."""
        instruction = f"End your reply with a line that holds only {form}"
        *earlier, last = _as_messages(prompt)
        messages = [*earlier, last | {"content": _with_paragraph(last["content"], instruction)}]
        for _ in range(ASKS_FOR_A_VERDICT):
            reply = await self.ask(messages, **parameters)
            last_line = reply.rpartition("</think>")[2].strip().rpartition("\n")[2]
            score = read(_bare(last_line)) if len(last_line) <= LONGEST_VERDICT else None
            if score is not None:
                return score
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": instruction}]
        raise Outage(f"the judge gave no verdict in {ASKS_FOR_A_VERDICT} replies. The last: {excerpt(reply, 300)!r}")

    async def _post(self, body: dict[str, Any]) -> Any:
        """The router has done the retrying."""
        import aiohttp

        url = f"http://{self._access.address}/v1/chat/completions"
        headers = {"Authorization": f"Bearer {self._access.key}"}
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=headers, timeout=aiohttp.ClientTimeout()
            ) as sent:
                reply = await sent.json()
        except aiohttp.ClientError as error:
            raise Outage(f"the judge cannot be reached ({summary(error)})") from None
        if not sent.ok:
            raise Outage(excerpt(reply["error"]["message"], 1000))
        return reply


def _as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _with_paragraph(content: str | list[Any], paragraph: str) -> str | list[Any]:
    if isinstance(content, str):
        return f"{content}\n\n{paragraph}"
    return [*content, {"type": "text", "text": paragraph}]


def _bare(line: str) -> str:
    """Without markup, a label such as `Verdict:`, a full stop or capitals."""
    return _LABEL.sub("", _MARKUP.sub("", line).strip()).strip().removesuffix(".").casefold()
