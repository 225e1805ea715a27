"""Where a response's text first holds one of its stop strings. Every engine asks here, so they end alike."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from verl_like.data.tokenizer import Tokenizer
from verl_like.models.source import ModelSource
from verl_like.rollout.engine import Request

BROKEN_CHARACTER = "\ufffd"  # what the decoder writes for a part of a character
CHARACTER_BYTES = 4  # at most, in UTF-8


class StopStrings:
    """Special tokens count as their text. The prompt does not count, and the tokens that were drawn earlier do."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._token_texts: dict[int, str] = {}

    def end(self, request: Request, token_ids: Sequence[int] | np.ndarray, checked: int) -> int | None:
        """How many of the request's new `token_ids` it takes to complete a stop string, if one is completed.

        The first `checked` tokens are known to complete none.
        """
        stops = request.sampling.stop
        if not stops:
            return None
        window = max(len(stop.encode()) for stop in stops) + CHARACTER_BYTES  # a token has at least one byte
        last_characters = {stop[-1] for stop in stops}
        if not all(character.isascii() for character in last_characters):  # it may be spelt in several tokens
            last_characters.add(BROKEN_CHARACTER)
        for index in range(checked, len(token_ids)):
            # Decoding is slow, and few tokens have the last character of a stop string.
            if last_characters.isdisjoint(self._text_of(int(token_ids[index]))):
                continue
            recent = [*request.drawn_ids[-window:], *token_ids[max(index - window, 0) : index + 1]]
            text = self._decode_tail(recent[-window:])
            if any(stop in text for stop in stops):
                return index + 1
        return None

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source.folder(), self._source.trust_remote_code)

    @cached_property
    def _lead_in(self) -> list[int]:
        return self._tokenizer.backend("a", add_special_tokens=False)["input_ids"]

    def _decode(self, token_ids: list[int]) -> str:
        """After other text, because some tokenizers drop the space that a text starts with."""
        lead_in = self._tokenizer.decode(self._lead_in)
        return self._tokenizer.decode(self._lead_in + token_ids, special_tokens=True).removeprefix(lead_in)

    def _text_of(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self._decode([token])
        return self._token_texts[token]

    def _decode_tail(self, token_ids: list[int]) -> str:
        """The tokens may start within a character, which makes some decoders spoil the characters after it too."""
        texts = []
        for start in range(CHARACTER_BYTES):
            texts.append(self._decode([int(token) for token in token_ids[start:]]))
            if not texts[-1].startswith(BROKEN_CHARACTER):
                break
        return BROKEN_CHARACTER.join(texts)
