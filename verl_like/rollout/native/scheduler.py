"""Which requests run, and in which pages. It works on whole arrays, once per round of several tokens.

A request's last known token is never in the cache: it is the input of the next decoding step.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from verl_like.images import EncodedImage
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.native.pages import SCRATCH, Pages

SLOT = np.dtype(
    [
        ("token", np.int64),
        ("length", np.int64),  # tokens in the cache
        ("shift", np.int64),  # of its positions, which images can leave behind its length
        ("seed", np.int64),
        ("top_k", np.int64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("stops", np.bool_),
        ("made", np.int64),
        ("limit", np.int64),
        ("pages", np.int64),
    ]
)


@dataclass(frozen=True, eq=False)
class Waiting:
    """A new request, or one that had to give its pages up, with what it had made by then."""

    request: Request
    token_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    log_probs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))


@dataclass(eq=False)
class Prefix:
    ids: np.ndarray
    pages: np.ndarray
    pictures: tuple[EncodedImage, ...]
    shift: int = 0  # known after the prefill


@dataclass
class Admission:
    """What the device must do before the admitted requests can decode: first the prefills, then the copies."""

    prefills: list[Prefix] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # from page, to page
    pictured: dict[int, Prefix] = field(default_factory=dict)  # the slots that need their prefix's shift


class Scheduler:
    def __init__(self, plan: EnginePlan, page_tokens: int, round_steps: int, stop_ids: Sequence[int]) -> None:
        self._plan, self._page_tokens, self._round_steps = plan, page_tokens, round_steps
        self._stop_ids = np.array(stop_ids, np.int32)
        width = self._pages_for(plan.max_length + round_steps)
        self.page_count = max(plan.cache_tokens // page_tokens, width + 3)  # one request always fits
        self._pages = Pages(self.page_count)
        self.slots = np.zeros(plan.max_requests, SLOT)
        self.table = np.full((plan.max_requests, width), SCRATCH, np.int32)
        self._token_ids = np.zeros((plan.max_requests, plan.max_length + round_steps), np.int32)
        self._log_probs = np.zeros(self._token_ids.shape, np.float32)
        self._requests: dict[int, Request] = {}  # by slot, the oldest first
        self._free_slots = list(reversed(range(plan.max_requests)))
        self._waiting: deque[Waiting] = deque()
        self._prefix: Prefix | None = None  # kept for the rest of a group that was admitted in part
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._waiting)

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if not 0 < len(request.prompt_ids) < self._plan.max_length or request.max_tokens < 1:
                raise ValueError(f"A prompt of {len(request.prompt_ids)} tokens leaves no room for a response.")
        self._waiting.extend(map(Waiting, requests))

    def abort(self, ids: Collection[int]) -> None:
        self._waiting = deque(waiting for waiting in self._waiting if waiting.request.id not in ids)
        for slot in [slot for slot, request in self._requests.items() if request.id in ids]:
            self._vacate(slot)
        self._drop_prefix()

    def admit(self) -> Admission:
        """Start waiting requests in order, as far as every running one keeps room for the next round."""
        admission, finished = Admission(), []
        reserved = int(self._missing_pages(self._running(), self._round_steps).sum())
        tokens = 0
        while self._waiting and self._free_slots:
            waiting = self._waiting[0]
            ids = np.concatenate([waiting.request.prompt_ids, waiting.token_ids])
            pictures = waiting.request.images.pictures if waiting.request.images else ()
            if self._prefix and not (np.array_equal(self._prefix.ids, ids[:-1]) and self._prefix.pictures == pictures):
                finished.append(self._prefix)
                self._prefix = None
            shared = (len(ids) - 1) // self._page_tokens
            own = self._pages_for(len(ids) - 1 + self._round_steps) - shared
            fresh = 0 if self._prefix else self._pages_for(len(ids) - 1)
            # A spare page for each running request keeps the newcomer from being preempted at once.
            fits = fresh + own + reserved + len(self._requests) <= self._pages.available
            if not fits and (self._requests or finished):
                break
            if not self._prefix:
                if tokens and tokens + len(ids) > self._plan.prefill_tokens:
                    break
                tokens += len(ids)
                self._prefix = Prefix(ids[:-1], self._pages.take(fresh), pictures)
                admission.prefills += [self._prefix] * (len(ids) > 1)
            pages = np.concatenate([self._prefix.pages[:shared], self._pages.take(own)])
            self._pages.share(pages[:shared])
            if shared < len(self._prefix.pages):  # each response continues the last page in a copy of its own
                admission.copies.append((int(self._prefix.pages[shared]), int(pages[shared])))
            slot = self._occupy(self._waiting.popleft(), ids, pages)
            if pictures:
                admission.pictured[slot] = self._prefix
        for prefix in finished:  # not sooner, or a prefill could overwrite a page before it is copied
            self._pages.release(prefix.pages)
        if not self._waiting:
            self._drop_prefix()
        return admission

    def next_round(self) -> tuple[np.ndarray, int]:
        """The slots to decode and the number of steps. If pages run out, the youngest requests wait again."""
        while True:
            running = self._running()
            steps = min(self._round_steps, int((self.slots["limit"] - self.slots["made"])[running].max(initial=0)))
            missing = self._missing_pages(running, steps)
            if missing.sum() <= self._pages.available:
                break
            if self._prefix:
                self._drop_prefix()
            else:
                self._waiting.appendleft(Waiting(*self._vacate(int(running[-1]))))
                self.preemptions += 1
        for added in range(int(missing.max(initial=0))):
            growing = running[missing > added]
            self.table[growing, self.slots["pages"][growing]] = self._pages.take(len(growing))
            self.slots["pages"][growing] += 1
        return running, steps

    def record(self, running: np.ndarray, token_ids: np.ndarray, log_probs: np.ndarray) -> list[Completion]:
        """Take a round's [requests, steps] results. What a request made after its end is cut off."""
        slots, steps = self.slots[running], token_ids.shape[1]
        places = slots["made"][:, None] + np.arange(steps)
        self._token_ids[running[:, None], places] = token_ids
        self._log_probs[running[:, None], places] = log_probs
        stops = np.isin(token_ids, self._stop_ids) & slots["stops"][:, None]
        ends = stops | (places + 1 >= slots["limit"][:, None])
        ended, first = ends.any(1), ends.argmax(1)
        self.slots["made"][running] += np.where(ended, first + 1, steps)
        self.slots["length"][running] += steps
        self.slots["token"][running] = token_ids[:, -1]
        completions = []
        for row in ended.nonzero()[0]:
            request, made, made_log_probs = self._vacate(int(running[row]))
            asked = made_log_probs if request.log_probs else None
            completions.append(Completion(request.id, made, asked, "stop" if stops[row, first[row]] else "length"))
        return completions

    def _running(self) -> np.ndarray:
        return np.fromiter(self._requests, np.int64, len(self._requests))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _missing_pages(self, running: np.ndarray, steps: int) -> np.ndarray:
        needed = -(-(self.slots["length"][running] + steps) // self._page_tokens)
        return np.maximum(needed - self.slots["pages"][running], 0)

    def _occupy(self, waiting: Waiting, ids: np.ndarray, pages: np.ndarray) -> int:
        slot, request, made = self._free_slots.pop(), waiting.request, len(waiting.token_ids)
        sampling, limit = request.sampling, min(request.max_tokens, self._plan.max_length - len(request.prompt_ids))
        settings = request.seed, sampling.top_k, sampling.temperature, sampling.top_p, not sampling.ignore_eos
        self.slots[slot] = (ids[-1], len(ids) - 1, 0, *settings, made, limit, len(pages))
        self.table[slot, : len(pages)] = pages
        self._token_ids[slot, :made], self._log_probs[slot, :made] = waiting.token_ids, waiting.log_probs
        self._requests[slot] = request
        return slot

    def _vacate(self, slot: int) -> tuple[Request, np.ndarray, np.ndarray]:
        made, held = self.slots["made"][slot], self.table[slot, : self.slots["pages"][slot]]
        self._pages.release(held)
        held[:] = SCRATCH
        self._free_slots.append(slot)
        return self._requests.pop(slot), self._token_ids[slot, :made].copy(), self._log_probs[slot, :made].copy()

    def _drop_prefix(self) -> None:
        if self._prefix:
            self._pages.release(self._prefix.pages)
            self._prefix = None
