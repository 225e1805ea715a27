"""The engines of a judge, and the requests that are on their way to them and back."""

import contextlib
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from verl_like.controller.engines import EngineGroup
from verl_like.rewards.outcome import Outage
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.messages import Instruction
from verl_like.sampling.balancer import Balancer
from verl_like.workers.judge import JudgeWorker

POLL_SECONDS = 0.02


class JudgeGroup(EngineGroup):
    role = "judge"


@dataclass(frozen=True)
class Question:
    request: Request
    answer: Future[Completion] = field(default_factory=Future)  # cancelling it aborts the request


class JudgeEngines:
    """In a pool of their own they serve all the time, from a thread. Otherwise they serve within `serve_until`."""

    def __init__(self, group: JudgeGroup, questions: queue.SimpleQueue[Question], takes_turns: bool) -> None:
        self.takes_turns = takes_turns
        self._group = group
        self._questions = questions
        self._open: dict[int, Question] = {}  # by request
        self._balancer = Balancer()
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve_always, daemon=True)
        if not takes_turns:
            self._wake()
            self._thread.start()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The trainer's ranks must be free. They are so again afterwards."""
        self._wake()
        try:
            yield
        finally:
            self._give_up("the judge's turn has ended")
            self._group.tell_to_pause()
        self._group.pause()
        self._group.call_all(JudgeWorker.offload)

    def serve_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._abort([question for question in self._open.values() if question.answer.cancelled()])
            self._deal(self._new_questions())
            for _, report in self._group.reports(POLL_SECONDS, has_work=bool(self._open)):
                for drawn in report.drawn:
                    self._answer(drawn.completion)

    def check(self) -> None:
        """Raises what has ended the thread."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _wake(self) -> None:
        self._group.call_all(JudgeWorker.wake)
        self._group.serve(version=0)

    def _serve_always(self) -> None:
        try:
            self.serve_until(self._closing.is_set)
        except Exception as error:
            self._failure = error
        while True:  # no function may be left waiting
            self._give_up("the judge's engines have stopped")
            if self._closing.wait(POLL_SECONDS):
                return

    def _new_questions(self) -> list[Question]:
        return [self._questions.get() for _ in range(self._questions.qsize())]

    def _deal(self, questions: list[Question]) -> None:
        if not questions:
            return
        self._open |= {question.request.id: question for question in questions}
        requests = [question.request for question in questions]
        for engine, own in self._balancer.deal(requests, self._group.engines).items():
            self._group.instruct(engine, Instruction(add=own))

    def _answer(self, completion: Completion) -> None:
        question = self._open.pop(completion.id, None)
        if question:
            self._balancer.remove(completion.id)
            with contextlib.suppress(InvalidStateError):  # it was cancelled just now
                question.answer.set_result(completion)

    def _abort(self, questions: list[Question]) -> None:
        ids_by_engine = defaultdict(list)
        for question in questions:
            del self._open[question.request.id]
            ids_by_engine[self._balancer.remove(question.request.id)].append(question.request.id)
        for engine, ids in ids_by_engine.items():
            assert engine is not None
            self._group.instruct(engine, Instruction(abort=ids))

    def _give_up(self, reason: str) -> None:
        for question in (*self._open.values(), *self._new_questions()):
            with contextlib.suppress(InvalidStateError):
                question.answer.set_exception(Outage(reason))
        self._open.clear()
        self._balancer = Balancer()
