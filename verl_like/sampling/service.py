"""The rollout service: submit groups, take them when they have their scores, publish weights.

It runs on the driver's own thread. It works inside `wait_until`, and through `tend` while the driver waits for the
trainer. Each response is scored as soon as it ends.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from verl_like.controller.engines import Engines
from verl_like.errors import Abandoned, RunError
from verl_like.rollout.engine import NO_TOKENS, Completion
from verl_like.rollout.messages import Drawn, Instruction, Report
from verl_like.sampling.balancer import Balancer
from verl_like.sampling.groups import Group, Purpose, Response
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Scoring
from verl_like.tracking.timings import Timings

ENGINE_POLL_SECONDS = 0.05
REWARD_POLL_SECONDS = 0.005


@dataclass
class Quota:
    """Once `left` more responses of these groups have ended, the rest are aborted."""

    groups: Sequence[Group]
    left: int


@dataclass(frozen=True)
class Unfinished:
    group: Group
    response: Response
    quota: Quota | None


class RolloutService:
    def __init__(self, engines: Engines, scoring: Scoring, check_stop: Callable[[], None]) -> None:
        self.engines = engines
        self.scoring = scoring
        self.version: int | None = None  # of the weights that were last published
        self.refill: Callable[[], None] = lambda: None  # what `tend` does first
        self.on_ended: Callable[[Group], None] = lambda group: None  # called when a group's last response ends
        self._check_stop = check_stop
        self._balancer = Balancer()
        self._unfinished: dict[int, Unfinished] = {}  # by request
        self._unplaced: set[int] = set()  # those of them that no engine has
        self._busy_seconds = 0.0
        self._is_working = False
        self._is_tending = False
        self._failure: RunError | None = None  # from `tend`

    @property
    def is_generating(self) -> bool:
        return bool(self._unfinished)

    def take_busy_seconds(self) -> float:
        """Of all engines together, since the last call."""
        seconds = self._busy_seconds
        self._busy_seconds = 0.0
        return seconds

    def submit(self, groups: Sequence[Group], enough: int | None = None) -> None:
        """A response that was drawn in part goes on. With `enough`, only so many responses are waited for."""
        quota = None if enough is None else Quota(groups, enough)
        for group in groups:
            for response in group.responses:
                if response.drawn and not response.drawn.is_paused:
                    self._score(group, response, response.drawn)
                else:
                    self._unfinished[response.request.id] = Unfinished(group, response, quota)
                    self._unplaced.add(response.request.id)

    def samples_of(self, group: Group) -> list[Sample] | None:
        """None until every response has its score."""
        if group.samples is None and group.has_ended and all(score.is_known for score in group.scores):
            group.samples = [self.scoring.sample_of(score) for score in group.scores]
        return group.samples

    def score_batch(self, groups: Iterable[Group]) -> None:
        """Hand these ended groups to a reward that takes whole batches, if they wait for that."""
        waiting = [group for group in groups if group.awaits_batch]
        scores = [score for group in waiting for score in group.scores]
        if any(score.awaits_model for score in scores):
            if self._is_tending:  # the reward model's devices are in use
                return
            self._release_devices()
        self.scoring.score_batch(scores)
        for group in waiting:
            group.awaits_batch = False

    def cancel(self, groups: Sequence[Group]) -> None:
        """Nobody will take these."""
        for group in groups:
            self.scoring.cancel(group.scores)
        self._abort([response for group in groups for response in group.responses])

    def publish(self, version: int, timed: Timings) -> None:
        """From now on, tokens are drawn with the actor's present weights.

        Engines on the trainer's devices take them when they next generate. The others take them now, in mid-response.
        """
        if version == self.version:
            return
        self.version = version
        if not self.engines.shares_devices:
            with self._working(), timed("update_weights"):
                self._receive(self.engines.pause())
                self.engines.resume(version)
                self._exchange(0)

    def wait_until(self, is_done: Callable[[], bool], timed: Timings) -> None:
        """Generate and score. `is_done` may submit and cancel groups. Afterwards the trainer's devices are free."""
        if self._failure:
            raise self._failure
        for phase in ("update_weights", "gen", "reward"):
            timed.seconds.setdefault(phase, 0.0)
        with self._working():
            try:
                while not is_done():
                    self._run_phase(is_done, timed)
            except Abandoned:
                self._release_devices()
                raise
            with timed("gen"):
                self._release_devices()

    def tend(self) -> None:
        """Keep separate engines supplied. It never waits, and a failure is kept for `wait_until`."""
        if self._is_working or self._failure:
            return
        self._is_tending = True
        try:
            with contextlib.suppress(Abandoned):  # the update that is under way must end first
                self.refill()
                self._exchange(0)
        except RunError as error:
            self._failure = error
        finally:
            self._is_tending = False

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """The service itself calls the trainer's ranks at times, and must not be tended meanwhile."""
        self._is_working = True
        try:
            yield
        finally:
            self._is_working = False

    def _run_phase(self, is_done: Callable[[], bool], timed: Timings) -> None:
        """Generate until that ends or an engine needs to resume; or else wait for rewards until there is new work."""
        if not self.is_generating:
            with timed("reward"):
                while not is_done() and not self.is_generating:
                    self._check_stop()
                    self._exchange(REWARD_POLL_SECONDS)
            return
        assert self.version is not None
        with timed("update_weights"):
            self.engines.resume(self.version)
        with timed("gen"):
            while not is_done() and self.is_generating and not self.engines.can_resume():
                self._check_stop()
                self._exchange(ENGINE_POLL_SECONDS)

    def _exchange(self, seconds: float) -> None:
        """Send out what has no engine, and take in the engines' reports."""
        self._place()
        self._receive(self.engines.reports(seconds, self._balancer.working()))
        self._place()
        for engine, count in self._balancer.surplus(self.engines.serving()).items():
            self._instruct(engine, Instruction(give_back=count))

    def _place(self) -> None:
        engines = self.engines.serving() if self._unplaced else []
        if not engines:
            return
        requests = [self._unfinished[request_id].response.remaining_request for request_id in sorted(self._unplaced)]
        self._unplaced.clear()
        for engine, own in self._balancer.deal(requests, engines).items():
            self._instruct(engine, Instruction(add=own))

    def _instruct(self, engine: int, instruction: Instruction) -> None:
        self._balancer.note_instruction(engine)
        self.engines.instruct(engine, instruction)

    def _release_devices(self) -> None:
        if self.engines.shares_devices:
            self._receive(self.engines.pause())

    def _receive(self, reports: list[tuple[int, Report]]) -> None:
        for engine, report in reports:
            self._balancer.note_report(engine, report)
            self._busy_seconds += report.busy_seconds
            for drawn in report.drawn:
                self._record(drawn)
            for request_id in self._balancer.requests_of(engine) if report.lost else report.given_back:
                self._take_back(request_id)

    def _record(self, drawn: Drawn) -> None:
        request_id = drawn.completion.id
        unfinished = self._unfinished.get(request_id)
        if unfinished is None:  # it was aborted meanwhile
            return
        response = unfinished.response
        response.drawn = drawn.after(response.drawn)
        if drawn.is_paused:
            self._take_back(request_id)
            return
        del self._unfinished[request_id]
        self._balancer.remove(request_id)
        self._score(unfinished.group, response, response.drawn)
        if unfinished.quota:
            self._count_towards(unfinished.quota)

    def _take_back(self, request_id: int) -> None:
        if request_id in self._unfinished:
            self._balancer.remove(request_id)
            self._unplaced.add(request_id)

    def _score(self, group: Group, response: Response, drawn: Drawn) -> None:
        response.score = self.scoring.submit(group.prompt, group.id, drawn, group.purpose == Purpose.VALIDATION)
        group.ended += 1
        if self.scoring.awaits_batch(response.score):
            group.awaits_batch = True
        if group.has_ended:
            self.on_ended(group)

    def _count_towards(self, quota: Quota) -> None:
        quota.left -= 1
        if quota.left:
            return
        late = [(group, response) for group in quota.groups for response in group.responses if not response.score]
        self._abort([response for _, response in late])
        for group, response in late:
            self._score(group, response, Drawn(Completion(response.request.id, NO_TOKENS, None, "abort")))

    def _abort(self, responses: Iterable[Response]) -> None:
        ids_by_engine = defaultdict(list)
        for response in responses:
            request_id = response.request.id
            self._unfinished.pop(request_id, None)
            self._unplaced.discard(request_id)
            engine = self._balancer.remove(request_id)
            if engine is not None:
                ids_by_engine[engine].append(request_id)
        for engine, ids in ids_by_engine.items():
            self._instruct(engine, Instruction(abort=ids))
