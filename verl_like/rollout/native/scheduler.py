"""Which requests run, and in which pages. It works on whole arrays, once per round of several tokens.

A request's last known token is never in the cache: it is the input of the next decoding step.
A round may start before the one before it is recorded. A request that ended meanwhile draws in vain for one round.
"""

import itertools
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, FinishReason, Request, check_lengths
from verl_like.rollout.native.pages import FIRST_STATE, SCRATCH, Pages
from verl_like.rollout.native.prefills import Admission, PageCopy, PartialCopy, Prefix, Run, Start
from verl_like.rollout.native.rounds import ON_DEVICE, Round
from verl_like.rollout.stop_strings import StopStrings

# Most attention kernels copy a prefix's keys and values for each run after it. So many take about one token's memory.
COPIED_KEYS_PER_TOKEN = 8
SLOT = np.dtype(
    [
        ("stay", np.int64),  # counts the times that any slot was occupied; 0 while this one is free
        ("token", np.int64),  # the last known one
        ("length", np.int64),  # tokens in the cache, after the rounds that have started
        ("shift", np.int64),  # of its positions, which images can leave behind its length
        ("state", np.int64),  # the row of its recurrent states
        ("seed", np.int64),
        ("top_k", np.int64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("stops_at_eos", np.bool_),
        ("has_own_stops", np.bool_),
        ("made", np.int64),  # tokens that this engine has drawn
        ("limit", np.int64),  # of `made`
        ("steps_left", np.int64),  # until the limit, after the rounds that have started
        ("pages", np.int64),
    ]
)


@dataclass(frozen=True, eq=False)
class Progress:
    """A request that has no slot, with what this engine has drawn for it."""

    request: Request
    token_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    log_probs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def all_ids(self) -> np.ndarray:
        return np.concatenate([self.request.prompt_ids, self.request.drawn_ids, self.token_ids])

    def completion(self, reason: FinishReason) -> Completion:
        log_probs = self.log_probs if self.request.log_probs else None
        return Completion(self.request.id, self.token_ids, log_probs, reason)


class Scheduler:
    def __init__(
        self, plan: EnginePlan, page_tokens: int, round_steps: int, stop_ids: Sequence[int], stop_strings: StopStrings
    ) -> None:
        self._plan = plan
        self._page_tokens = page_tokens
        self._round_steps = round_steps
        self._stop_ids = np.array(stop_ids, np.int32)
        self._stop_strings = stop_strings
        width = self._pages_for(plan.max_length + round_steps)
        self.page_count = max(plan.cache_tokens // page_tokens, width + 3)  # one request always fits
        self._pages = Pages(self.page_count)
        self.slots = np.zeros(plan.max_requests, SLOT)
        self.table = np.full((plan.max_requests, width), SCRATCH, np.int32)
        self._token_ids = np.zeros((plan.max_requests, plan.max_length + round_steps), np.int32)
        self._log_probs = np.zeros(self._token_ids.shape, np.float32)
        self._requests: dict[int, Request] = {}  # by slot, the oldest first
        self._free_slots = list(reversed(range(plan.max_requests)))
        self._waiting: deque[Progress] = deque()
        self._prefix: Prefix | None = None  # kept for the rest of a group that was admitted in part
        self._stays = itertools.count(1)
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._waiting)

    def waiting(self) -> list[int]:
        return [entry.request.id for entry in self._waiting if not len(entry.token_ids)]

    def add(self, requests: Sequence[Request]) -> None:
        check_lengths(requests, self._plan.max_length)
        self._waiting.extend(Progress(request) for request in requests)

    def abort(self, ids: Collection[int]) -> None:
        ids = set(ids)
        self._waiting = deque(entry for entry in self._waiting if entry.request.id not in ids)
        for slot, request in list(self._requests.items()):
            if request.id in ids:
                self._vacate(slot)
        self._drop_prefix()

    def pause(self) -> list[Completion]:
        paused = [self._vacate(slot) for slot in list(self._requests)]
        paused += self._waiting
        self._waiting.clear()
        self._drop_prefix()
        return [progress.completion("abort") for progress in paused]

    def admit(self) -> Admission:
        """Start waiting requests in order, as far as every running one keeps room for the next round."""
        admission = Admission()
        used_up: list[Prefix] = []
        reserved = int(self._missing_pages(self._running(), self._round_steps).sum())
        while self._waiting and self._free_slots:
            request = self._waiting[0].request
            ids = self._waiting[0].all_ids()
            # A resumed response shares the prompt with its group. One that was preempted comes back alone.
            prefix_length = len(request.prompt_ids) - 1 if len(request.drawn_ids) else len(ids) - 1
            if self._prefix and not self._prefix.equals(ids[:prefix_length], request.encoded_images):
                used_up.append(self._prefix)
                self._prefix = None

            needed = self._own_pages(len(ids), prefix_length)
            if not self._prefix:
                needed += self._pages_for(prefix_length)
            # A spare page for each running request keeps the newcomer from being preempted at once.
            fits = needed + reserved + len(self._requests) <= self._pages.available
            if not fits and (self._requests or used_up):
                break

            own_tokens = len(ids) - 1 - prefix_length
            # A response's run needs its prefix in the same pass, even if an earlier pass has stored that.
            runs_prefix = not self._prefix or (own_tokens > 0 and not admission.has_run_of(self._prefix))
            tokens = _prefill_cost(prefix_length, own_tokens, runs_prefix)
            if tokens and admission.tokens and admission.tokens + tokens > self._plan.prefill_tokens:
                break
            admission.tokens += tokens

            if not self._prefix:
                pages = self._pages.take(self._pages_for(prefix_length))
                self._prefix = Prefix(ids[:prefix_length], pages, request.encoded_images)
            if runs_prefix and prefix_length:
                admission.prefills.append(Run(self._prefix, self._prefix.ids, 0, self._prefix.pages))
            self._start(self._waiting.popleft(), ids, self._prefix, admission)
        for prefix in used_up:  # not sooner, or a prefill could overwrite a page before it is copied
            self._pages.release(prefix.pages)
        if not self._waiting:
            self._drop_prefix()
        return admission

    def next_round(self) -> Round | None:
        """It counts as started. If pages run out, the youngest requests wait again."""
        while True:
            running = self._running()
            running = running[self.slots["steps_left"][running] > 0]
            if not len(running):
                return None
            steps = min(self._round_steps, int(self.slots["steps_left"][running].max()))
            missing = self._missing_pages(running, steps)
            if missing.sum() <= self._pages.available:
                break
            if self._prefix:
                self._drop_prefix()
            else:
                self._waiting.appendleft(self._vacate(int(running[-1])))
                self.preemptions += 1
        for added in range(int(missing.max(initial=0))):
            growing = running[missing > added]
            self.table[growing, self.slots["pages"][growing]] = self._pages.take(len(growing))
            self.slots["pages"][growing] += 1
        requests = [self._requests[slot] for slot in running.tolist()]
        started = Round(steps, running, self.slots[running], self.table[running], requests, self._penalised(running))
        self.slots["token"][running] = ON_DEVICE
        self.slots["length"][running] += steps
        self.slots["steps_left"][running] -= steps
        return started

    def _penalised(self, running: np.ndarray) -> dict[int, np.ndarray]:
        rows = (self.slots["repetition_penalty"][running] != 1).nonzero()[0]
        return {int(row): self._progress(int(running[row])).all_ids() for row in rows}

    def record(self, started: Round, token_ids: np.ndarray, log_probs: np.ndarray) -> list[Completion]:
        """Take a round's [requests, steps] results. What a request made after its end is cut off."""
        is_still_here = self.slots["stay"][started.running] == started.slots["stay"]
        running = started.running[is_still_here]
        token_ids = token_ids[is_still_here]
        log_probs = log_probs[is_still_here]
        slots = self.slots[running]
        steps = started.steps
        places = slots["made"][:, None] + np.arange(steps)
        self._token_ids[running[:, None], places] = token_ids
        self._log_probs[running[:, None], places] = log_probs

        stops = np.isin(token_ids, self._stop_ids) & slots["stops_at_eos"][:, None]
        for row in slots["has_own_stops"].nonzero()[0]:
            stops[row] |= self._own_stops(int(running[row]), steps)
        ends = stops | (places + 1 >= slots["limit"][:, None])
        ended = ends.any(1)
        last_step = ends.argmax(1)

        self.slots["made"][running] += np.where(ended, last_step + 1, steps)
        completions = []
        for row in ended.nonzero()[0]:
            reason: FinishReason = "stop" if stops[row, last_step[row]] else "length"
            completions.append(self._vacate(int(running[row])).completion(reason))
        return completions

    def _own_stops(self, slot: int, steps: int) -> np.ndarray:
        """[steps]: where the request's own stop ids and stop strings end it, in the round that is being recorded."""
        request = self._requests[slot]
        made = int(self.slots["made"][slot])
        token_ids = self._token_ids[slot, : made + steps]
        stops = np.array([token in request.sampling.stop_token_ids for token in token_ids[made:].tolist()])
        end = self._stop_strings.end(request, token_ids, checked=made)
        if end is not None:
            stops[end - 1 - made] = True
        return stops

    def _running(self) -> np.ndarray:
        return np.fromiter(self._requests, np.int64, len(self._requests))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _own_pages(self, length: int, prefix_length: int) -> int:
        """What a request needs for its first round, beyond the full pages of its prefix."""
        return self._pages_for(length - 1 + self._round_steps) - prefix_length // self._page_tokens

    def _missing_pages(self, running: np.ndarray, steps: int) -> np.ndarray:
        needed = -(-(self.slots["length"][running] + steps) // self._page_tokens)
        return np.maximum(needed - self.slots["pages"][running], 0)

    def _start(self, progress: Progress, ids: np.ndarray, prefix: Prefix, admission: Admission) -> None:
        prefix_length = len(prefix.ids)
        full_pages, last_page_tokens = divmod(prefix_length, self._page_tokens)
        self._pages.share(prefix.pages[:full_pages])
        own_pages = self._pages.take(self._own_pages(len(ids), prefix_length))
        pages = np.concatenate([prefix.pages[:full_pages], own_pages])

        after_prefix = ids[prefix_length:-1]
        own_run = Run(prefix, after_prefix, prefix_length, pages) if len(after_prefix) else None
        if own_run:
            admission.prefills.append(own_run)
        if last_page_tokens:
            copy = PageCopy(source=int(prefix.pages[-1]), target=int(own_pages[0]))
            if own_run:
                admission.partial_copies.append(PartialCopy(copy.source, copy.target, last_page_tokens))
            else:
                admission.copies.append(copy)
        slot = self._occupy(progress, ids, pages)
        admission.starts.append(Start(FIRST_STATE + slot, prefix, own_run))
        admission.prefixes[progress.request.id] = prefix
        if prefix.images:
            admission.slots_with_images[slot] = prefix

    def _occupy(self, progress: Progress, ids: np.ndarray, pages: np.ndarray) -> int:
        slot = self._free_slots.pop()
        request = progress.request
        sampling = request.sampling
        made = len(progress.token_ids)
        limit = request.tokens_left(self._plan.max_length)
        state = {
            "stay": next(self._stays),
            "token": ids[-1],
            "length": len(ids) - 1,
            "shift": 0,
            "state": FIRST_STATE + slot,
            "seed": request.seed,
            "top_k": sampling.top_k,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stops_at_eos": not sampling.ignore_eos,
            "has_own_stops": bool(sampling.stop or sampling.stop_token_ids),
            "made": made,
            "limit": limit,
            "steps_left": limit - made,
            "pages": len(pages),
        }
        self.slots[slot] = tuple(state[name] for name in SLOT.names or ())
        self.table[slot, : len(pages)] = pages
        self._token_ids[slot, :made] = progress.token_ids
        self._log_probs[slot, :made] = progress.log_probs
        self._requests[slot] = request
        return slot

    def _progress(self, slot: int) -> Progress:
        made = self.slots["made"][slot]
        return Progress(self._requests[slot], self._token_ids[slot, :made].copy(), self._log_probs[slot, :made].copy())

    def _vacate(self, slot: int) -> Progress:
        progress = self._progress(slot)
        pages = self.table[slot, : self.slots["pages"][slot]]
        self._pages.release(pages)
        pages[:] = SCRATCH
        self.slots["stay"][slot] = 0
        self._free_slots.append(slot)
        del self._requests[slot]
        return progress

    def _drop_prefix(self) -> None:
        if self._prefix:
            self._pages.release(self._prefix.pages)
            self._prefix = None


def _prefill_cost(prefix_length: int, own_tokens: int, runs_prefix: bool) -> int:
    """In tokens, against the limit of one prefill."""
    cost = prefix_length + 1 if runs_prefix else 0
    if own_tokens:
        cost += own_tokens + prefix_length // COPIED_KEYS_PER_TOKEN
    return cost
