"""The requests that a server is working on. Their tokens arrive in streams, each read by a thread."""

import base64
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from verl_like.errors import InputError
from verl_like.images import EncodedImage
from verl_like.rollout.engine import Completion, FinishReason, Request, check_lengths
from verl_like.rollout.sglang.server import SglangServer
from verl_like.rollout.stop_strings import StopStrings

REQUESTS_PER_STREAM = 32  # for each message, the server looks at all requests of its stream
WAIT_SECONDS = 0.02
SILENT_SECONDS = 10


@dataclass(eq=False)
class Unfinished:
    request: Request
    rid: str = ""  # its name in the server
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    sent_tokens: int = 0  # of `token_ids`, those that the server got as a part of the prompt

    def completion(self, reason: FinishReason, length: int | None = None) -> Completion:
        log_probs = np.array(self.log_probs[:length], np.float32) if self.request.log_probs else None
        return Completion(self.request.id, np.array(self.token_ids[:length], np.int32), log_probs, reason)


class Streams:
    def __init__(
        self, server: SglangServer, max_length: int, stop_ids: Sequence[int], stop_strings: StopStrings
    ) -> None:
        self._server = server
        self._max_length = max_length
        self._stop_ids = stop_ids
        self._stop_strings = stop_strings
        self._numbers = itertools.count()
        self._unfinished: dict[int, Unfinished] = {}
        self._in_server: dict[str, Unfinished | None] = {}  # by rid; None once nobody wants the rest
        self._events: queue.SimpleQueue[dict[str, Any] | Exception] = queue.SimpleQueue()
        self._last_exchange = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def waiting(self) -> list[int]:
        return [id for id, entry in self._unfinished.items() if not entry.token_ids]

    def add(self, requests: Sequence[Request]) -> None:
        check_lengths(requests, self._max_length)
        if any(request.sampling.penalises for request in requests):
            raise InputError("An agent asked for a repetition_penalty, which SGLang does not apply to the prompt.")
        entries = [Unfinished(request) for request in requests]
        self._unfinished |= {entry.request.id: entry for entry in entries}
        # A stream's requests all have images, or none has.
        for _, alike in itertools.groupby(entries, lambda entry: bool(entry.request.images)):
            while batch := list(itertools.islice(alike, REQUESTS_PER_STREAM)):
                self._send(batch)

    def abort(self, ids: Collection[int]) -> None:
        for id in self._unfinished.keys() & ids:
            self._drop(self._unfinished[id])

    def step(self) -> list[Completion]:
        """After a long silence it waits for the next message, so that a server which hangs counts as a stall."""
        is_silent = time.monotonic() - self._last_exchange > SILENT_SECONDS
        ended = []
        for event in self._take_events(None if is_silent and self._in_server else WAIT_SECONDS):
            ended += self._follow(event, resends=True)
        return ended

    def pause(self) -> list[Completion]:
        """A response that has ended since the last step comes with its own reason."""
        ended = []
        while self._in_server:
            self._server.post("/abort_request", {"abort_all": True})  # again, for what was still on its way in
            for event in self._take_events(WAIT_SECONDS):
                ended += self._follow(event, resends=False)
        ended += [entry.completion("abort") for entry in self._unfinished.values()]
        self._unfinished.clear()
        return ended

    def _send(self, entries: list[Unfinished]) -> None:
        for entry in entries:
            entry.rid = f"{next(self._numbers):016x}"  # of one length, because an abort takes a rid as a prefix
            entry.sent_tokens = len(entry.token_ids)
            self._in_server[entry.rid] = entry
        body = {
            "stream": True,
            "rid": [entry.rid for entry in entries],
            "input_ids": [_all_ids(entry) for entry in entries],
            "sampling_params": [self._sampling_parameters(entry) for entry in entries],
            "return_logprob": [entry.request.log_probs for entry in entries],
        }
        if entries[0].request.images:
            as_urls = lru_cache(1)(_as_urls)  # the requests of a group are adjacent
            body["image_data"] = [as_urls(entry.request.encoded_images) for entry in entries]
        self._last_exchange = time.monotonic()
        threading.Thread(target=self._read, args=(body,), daemon=True).start()

    def _sampling_parameters(self, entry: Unfinished) -> dict[str, Any]:
        request = entry.request
        sampling = request.sampling
        stop_ids = sampling.stop_ids(self._stop_ids)
        return {
            "max_new_tokens": request.tokens_left(self._max_length) - len(entry.token_ids),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "stop_token_ids": stop_ids,
            "ignore_eos": not stop_ids,  # it would turn off `stop_token_ids` too
            "sampling_seed": request.seed,
        }

    def _read(self, body: dict[str, Any]) -> None:
        try:
            for event in self._server.events("/generate", body):
                self._events.put(event)
        except Exception as error:  # the engine's thread raises it
            self._events.put(error)

    def _take_events(self, seconds: float | None) -> Iterator[dict[str, Any]]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            self._last_exchange = time.monotonic()
            while True:
                events.append(self._events.get_nowait())
        for event in events:
            if isinstance(event, Exception):
                raise event
            if "error" in event:
                raise self._server.failure(f"it refused a request: {event['error']['message']}")
            yield event

    def _follow(self, event: dict[str, Any], resends: bool) -> list[Completion]:
        """The completion, if this message ends a response."""
        rid = event["meta_info"]["id"]
        finish = event["meta_info"]["finish_reason"]
        if finish and finish.get("status_code"):
            raise self._server.failure(f"it gave up a request: {finish['message']}")
        entry = self._in_server.pop(rid) if finish else self._in_server[rid]
        if entry is None:
            if not finish:  # the abort overtook the request
                self._server.post("/abort_request", {"rid": rid})
            return []
        checked = len(entry.token_ids)
        _add_tokens(entry, event)
        completion = self._if_complete(entry, checked)
        if completion:
            self._drop(entry)
            return [completion]
        if finish and resends:
            if finish["type"] != "stop":
                raise self._server.failure(f"it ended a request too soon, with {finish}")
            self._send([entry])  # SGLang also stops at ids from the model's files that are not ours
        return []

    def _if_complete(self, entry: Unfinished, checked: int) -> Completion | None:
        request = entry.request
        end = self._stop_strings.end(request, entry.token_ids, checked)
        if end is not None:
            return entry.completion("stop", end)
        if entry.token_ids and entry.token_ids[-1] in request.sampling.stop_ids(self._stop_ids):
            return entry.completion("stop")
        if len(entry.token_ids) == request.tokens_left(self._max_length):
            return entry.completion("length")
        return None

    def _drop(self, entry: Unfinished) -> None:
        del self._unfinished[entry.request.id]
        if entry.rid in self._in_server:
            self._in_server[entry.rid] = None
            self._server.post("/abort_request", {"rid": entry.rid})


def _add_tokens(entry: Unfinished, event: dict[str, Any]) -> None:
    """A request that is aborted while it waits for memory repeats its last token. Such a message is left out."""
    meta = event["meta_info"]
    if len(entry.token_ids) + len(event["output_ids"]) != entry.sent_tokens + meta["completion_tokens"]:
        return
    entry.token_ids += event["output_ids"]
    if entry.request.log_probs and event["output_ids"]:
        entry.log_probs += [log_prob for log_prob, _, _ in meta["output_token_logprobs"]]


def _all_ids(entry: Unfinished) -> list[int]:
    return [*entry.request.prompt_ids.tolist(), *entry.request.drawn_ids.tolist(), *entry.token_ids]


def _as_urls(images: tuple[EncodedImage, ...]) -> list[str]:
    """Each as the trainer sees it: upright, opaque and within its limits."""
    contents = [EncodedImage.of(image.open()).content() for image in images]
    return ["data:image/png;base64," + base64.b64encode(content).decode() for content in contents]
