"""Scoring without a run, and servers on the loopback that stand in for a judge and for sandbox-fusion."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from verl_like.config.reward_services import SandboxConfig
from verl_like.rewards.background import in_background
from verl_like.rewards.outcome import Outcome
from verl_like.rewards.sandbox.choice import sandbox_of
from verl_like.rewards.sandbox.programs import Program

PATIENCE = 120


def outcomes_of(pool, attempts):
    """Under the policies for failures."""
    futures = [pool.submit(attempt) for attempt in attempts]
    pool.flush(futures)
    return [
        pool.under_policy(attempt, future.result(PATIENCE)) for attempt, future in zip(attempts, futures, strict=True)
    ]


def scored(config, pool, attempts, router=None, check_stop=lambda: None):
    """The outcomes as a step gets them, with its warnings."""
    from verl_like.rollout.engine import NO_TOKENS, Completion
    from verl_like.sampling.samples import Sample
    from verl_like.sampling.scoring import Pending, Scoring

    scoring = Scoring(config, None, pool, None, check_stop, router=router)
    completion = Completion(0, NO_TOKENS, None, "stop")
    scores = [Pending(Sample(None, 0, completion, attempt, Outcome()), pool.submit(attempt)) for attempt in attempts]
    scoring.score_batch(scores)
    outcomes = [scoring.sample_of(score).outcome for score in scores]
    scoring.warn_of_failures(scores)
    return outcomes


def fenced(code):
    return f"Here it is.\n```python\n{code}\n```\nDone."


@dataclass
class Answer:
    body: Any  # bytes are sent as they are; None closes the connection without a word
    status: int = 200
    headers: dict = field(default_factory=dict)


@contextlib.contextmanager
def serving(answer):
    """Gives the address. `answer(body, request)` returns an `Answer`, in a thread for each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self)
            if reply.body is None:
                return
            content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(reply.status)
                for name, value in (reply.headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_reply(text, finish_reason="stop"):
    return Answer({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]})


class Fusion:
    """Answers as a sandbox-fusion server does. The local sandbox runs the code."""

    def __init__(self):
        self.requests = []
        self._sandbox = sandbox_of(SandboxConfig(run_timeout=1), PATIENCE)

    def __call__(self, body, request):
        self.requests.append(body)
        (result,) = in_background(self._sandbox.run([Program(body["code"], body["stdin"])])).result()
        run = {
            "status": "TimeLimitExceeded" if result.exceeded == "time" else "Finished",
            "stdout": result.stdout,
            "stderr": result.stderr,
            "return_code": result.exit_code,
            "execution_time": 0.1,
        }
        return Answer(
            {"status": "Success" if result.succeeded else "Failed", "compile_result": None, "run_result": run}
        )
