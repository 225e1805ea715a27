"""The program of a scoring process. It runs the reward function in its main thread, and answers each job as it ends.

It first receives the settings and the `Resources`, and answers with `Needs` or an `InputError`.
Then each `Job` gets a `Reply`.
"""

import asyncio
import contextlib
import faulthandler
import sys
import time
from functools import partial
from multiprocessing.connection import Connection

from verl_like.config.reward import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.activity import Activity
from verl_like.rewards.event_loop import NO_JOB, JobLoop
from verl_like.rewards.function import RewardFunction
from verl_like.rewards.outcome import Outcome
from verl_like.rewards.process import Job, Reply
from verl_like.rewards.resources import Resources
from verl_like.rewards.signature import time_limit
from verl_like.signals import leave_stopping_to_driver

HEARTBEAT_SECONDS = 0.5
ORPHAN_SECONDS = 15.0  # after the time limit, by when a living driver would have killed a process that hangs


class Server:
    def __init__(self, pipe: Connection, activity: Activity, config: RewardConfig, resources: Resources) -> None:
        self._pipe = pipe
        self._activity = activity
        self._loop = JobLoop(self._report)
        self._function = RewardFunction(config, self._loop, resources)
        self._limit = time_limit(config, self._function.style)
        self._watchdog_set_at = -HEARTBEAT_SECONDS
        self._tasks: set[asyncio.Task[list[Outcome]]] = set()  # the loop itself keeps only weak references

    def serve(self) -> None:
        self._beat()
        self._pipe.send(self._function.needs)
        self._loop.add_reader(self._pipe.fileno(), self._loop.stop)
        while True:
            self._loop.run_forever()  # until a job arrives
            if self._pipe.poll():
                self._start(self._pipe.recv())

    def _start(self, job: Job) -> None:
        task = self._function.start(job.number, job.attempts, job.trainer_state)
        self._tasks.add(task)
        task.add_done_callback(partial(self._reply, job))

    def _reply(self, job: Job, task: asyncio.Task[list[Outcome]]) -> None:
        self._tasks.remove(task)
        try:
            outcomes = task.result()
        except (Exception, asyncio.CancelledError) as error:  # the user's code may cancel tasks that are not its own
            outcomes = [Outcome.raised(error)] * len(job.attempts)
        with contextlib.suppress(OSError, ValueError):  # the reward's output may have nowhere to go
            sys.stdout.flush()
        with contextlib.suppress(ConnectionError):
            self._pipe.send(Reply(job.number, outcomes))

    def _beat(self) -> None:
        self._report(NO_JOB)
        self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def _report(self, job: int) -> None:
        self._activity.record(job)
        if time.monotonic() > self._watchdog_set_at + HEARTBEAT_SECONDS:
            self._watchdog_set_at = time.monotonic()
            # Should the driver be killed, a function that spins must still end.
            faulthandler.dump_traceback_later(self._limit.seconds + ORPHAN_SECONDS, exit=True)


def main(pipe_descriptor: int, activity_descriptor: int) -> None:
    leave_stopping_to_driver()
    pipe = Connection(pipe_descriptor)
    config, resources = pipe.recv()
    try:
        server = Server(pipe, Activity(activity_descriptor), config, resources)
    except InputError as error:
        pipe.send(error)
        return
    server.serve()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]), int(sys.argv[2]))
