"""One thread that hands jobs to the scoring processes as they have room, and replaces those that hang or die."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from verl_like.config.reward import RewardConfig
from verl_like.cores import usable_cores
from verl_like.errors import InputError, summary
from verl_like.rewards.event_loop import NO_JOB
from verl_like.rewards.outcome import Attempt, Outcome, TrainerState
from verl_like.rewards.process import Job, Message, Reply, ScoringProcess
from verl_like.rewards.resources import Resources
from verl_like.rewards.signature import BATCHED, KEY, Needs, time_limit

ASYNC_CALLS_PER_PROCESS = 64
MOST_DEFAULT_PROCESSES = 8
LOAD_SECONDS = 300.0
GRACE_SECONDS = 5.0  # added to the time limit for a process that is silent while no job's code runs
CHECK_SECONDS = 0.05
CRASHES_BEFORE_ISOLATION = 3


@dataclass(frozen=True)
class Submission:
    attempt: Attempt
    future: Future[Outcome]


@dataclass(eq=False)
class _Ticket:
    """A job's way through the dispatcher."""

    submissions: list[Submission]
    trainer_state: TrainerState
    started: bool = False
    crashes: int = 0  # processes that were lost while it ran in them
    isolated: bool = False  # it runs with no other beside it

    def start(self) -> bool:
        """Leave out what was cancelled; the rest can no longer be. False if nothing is left."""
        if not self.started:
            self.started = True
            self.submissions = [entry for entry in self.submissions if entry.future.set_running_or_notify_cancel()]
        return bool(self.submissions)

    def finish(self, outcomes: list[Outcome]) -> None:
        for submission, outcome in zip(self.submissions, outcomes, strict=True):
            submission.future.set_result(outcome)

    def fail(self, outcome: Outcome) -> None:
        self.start()
        self.finish([outcome] * len(self.submissions))


@dataclass
class _Load:
    """What one process has to do."""

    ready: bool = False
    tickets: dict[int, _Ticket] = field(default_factory=dict)  # by job number


class Dispatcher:
    """Waits until the first process has loaded the function, and raises `InputError` if it cannot."""

    def __init__(self, config: RewardConfig, resources: Resources, environment: dict[str, str]) -> None:
        self._config = config
        self._resources = resources
        self._environment = environment
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._refusal: Outcome | None = None  # what every job gets once the dispatcher has stopped
        self._loaded: Future[Needs] = Future()
        # All that follows belongs to the dispatcher's thread.
        self._processes: dict[ScoringProcess, _Load] = {}
        self._waiting: deque[_Ticket] = deque()
        self._suspects: deque[_Ticket] = deque()  # they wait for a process of their own
        self._process_count = 1  # until the function's style is known
        self._next_call_at = 0.0  # under a limit on the rate
        self._job_numbers = itertools.count()
        self._start_process()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        try:
            self.needs = self._loaded.result()
        except BaseException:
            self.close()
            raise

    def put(self, submissions: list[Submission], trainer_state: TrainerState) -> None:
        """One job. From any thread."""
        ticket = _Ticket(submissions, trainer_state)
        with self._closing:
            refusal = self._refusal
            if refusal is None:
                self._inbox.put(partial(self._waiting.append, ticket))
        if refusal:
            ticket.fail(refusal)

    def close(self) -> None:
        self._refuse("scoring was shut down")
        self._thread.join()

    def _refuse(self, reason: str) -> None:
        with self._closing:
            self._refusal = self._refusal or Outcome(failure="fatal", detail=reason)

    def _run(self) -> None:
        next_check = 0.0
        try:
            while self._refusal is None:
                self._handle_inbox(CHECK_SECONDS)
                if time.monotonic() > next_check:
                    self._check_processes()
                    next_check = time.monotonic() + CHECK_SECONDS
                self._assign()
        except Exception as error:  # no future may stay open
            self._refuse(str(error) if isinstance(error, InputError) else summary(error))
            if not self._loaded.done():
                self._loaded.set_exception(error)
        self._shut_down()

    def _handle_inbox(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=seconds)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _shut_down(self) -> None:
        assert self._refusal is not None
        for process, load in self._processes.items():
            process.kill()
            self._waiting.extend(load.tickets.values())
        self._processes.clear()
        self._handle_inbox(0)
        for ticket in (*self._waiting, *self._suspects):
            ticket.fail(self._refusal)

    def _start_process(self) -> None:
        def deliver(process: ScoringProcess, message: Message) -> None:
            self._inbox.put(partial(self._receive, process, message))

        self._processes[ScoringProcess(self._config, self._resources, self._environment, deliver)] = _Load()

    def _start_missing_processes(self) -> None:
        while len(self._processes) < self._process_count:
            self._start_process()

    def _receive(self, process: ScoringProcess, message: Message) -> None:
        load = self._processes.get(process)
        if load is None:
            return  # it has been given up
        if isinstance(message, Reply):
            load.tickets.pop(message.job).finish(message.outcomes)
        elif isinstance(message, Needs):
            load.ready = True
            if not self._loaded.done():
                self._loaded.set_result(message)
                self._process_count = _process_count(self._config, message)
                self._start_missing_processes()
        elif isinstance(message, InputError):
            raise message
        else:
            self._give_up(process)

    def _check_processes(self) -> None:
        for process, load in list(self._processes.items()):
            if not load.ready:
                if time.monotonic() > process.started_at + max(LOAD_SECONDS, self._config.timeout):
                    self._give_up(process)
                continue
            limit = time_limit(self._config, self._loaded.result().style)
            grace = GRACE_SECONDS if process.activity.job == NO_JOB else 0.0
            if process.exit_code is not None:  # its children may keep the pipe open
                self._give_up(process)
            elif process.activity.seconds_unchanged > limit.seconds + grace:
                self._give_up(process, limit.exceeded)

    def _give_up(self, process: ScoringProcess, outcome: Outcome | None = None) -> None:
        """Only a job that had the process to itself fails. The others run again, and a likely cause runs alone."""
        process.kill()
        load = self._processes.pop(process)
        if not load.ready:
            raise InputError(f"{KEY}: the process that loaded the file hung or died.")
        outcome = outcome or Outcome(failure="error", detail=f"its process died (code {process.exit_code})")
        last_active = process.activity.job
        for number, ticket in load.tickets.items():
            ticket.crashes += 1
            if ticket.isolated or (len(load.tickets) == 1 and last_active in (number, NO_JOB)):
                ticket.fail(outcome)
            elif last_active in (number, NO_JOB) or ticket.crashes >= CRASHES_BEFORE_ISOLATION:
                ticket.isolated = True
                self._suspects.append(ticket)
            else:
                self._waiting.appendleft(ticket)

    def _assign(self) -> None:
        if not self._waiting and not self._suspects:
            return
        self._start_missing_processes()
        while self._may_call() and (open_processes := self._processes_with_room(self._room())):
            process = min(open_processes, key=lambda process: len(self._processes[process].tickets))
            if self._suspects and not self._processes[process].tickets:
                self._send(process, self._suspects.popleft())
            elif self._waiting:
                self._send(process, self._waiting.popleft())
            else:
                return

    def _may_call(self) -> bool:
        running = sum(len(load.tickets) for load in self._processes.values())
        return running < (self._config.calls_at_once or math.inf) and time.monotonic() >= self._next_call_at

    def _room(self) -> int:
        """The calls that one process takes at once."""
        if self._loaded.result().style != "async":
            return 1
        return self._config.calls_at_once or ASYNC_CALLS_PER_PROCESS

    def _processes_with_room(self, room: int) -> list[ScoringProcess]:
        processes = []
        for process, load in self._processes.items():
            is_reserved = any(ticket.isolated for ticket in load.tickets.values())
            if load.ready and len(load.tickets) < room and not is_reserved:
                processes.append(process)
        return processes

    def _send(self, process: ScoringProcess, ticket: _Ticket) -> None:
        if not ticket.start():
            return
        attempts = [submission.attempt for submission in ticket.submissions]
        job = Job(next(self._job_numbers), attempts, ticket.trainer_state)
        self._processes[process].tickets[job.number] = ticket
        process.send(job)
        # This thread may have looked a little late, which must not lower the rate.
        due_at = max(self._next_call_at, time.monotonic() - CHECK_SECONDS)
        self._next_call_at = due_at + self._config.seconds_between_calls


def _process_count(config: RewardConfig, needs: Needs) -> int:
    if needs.style in BATCHED:
        return 1
    half_the_cores = max(1, usable_cores() // 2)
    return config.num_workers or min(MOST_DEFAULT_PROCESSES, half_the_cores)
