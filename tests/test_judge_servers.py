"""A judge on a server that is late, busy, broken or talks nonsense gives no response a wrong score in silence."""

import asyncio
import contextlib
import json
import re
import threading
import time
import urllib.error
import urllib.request
from collections import defaultdict
from email.utils import formatdate

import pytest

from support.rewards import Answer, chat_reply, scored, serving
from support.runs import column, read_rows, toy_settings, train
from verl_like.commands import rescore
from verl_like.config import load_config
from verl_like.config.load import load_part
from verl_like.errors import InputError, RunError
from verl_like.rewards import remote
from verl_like.rewards.judge import Judge
from verl_like.rewards.outcome import Attempt, Outage
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.resources import Resources
from verl_like.rewards.router import Router

WITH_JUDGE = """
async def compute_score(solution_str, ground_truth, judge):
    return await judge.choose(f"Case <{ground_truth}>: {solution_str}", {"YES": 1, "NO": 0.25})
"""
HIDES_FAILURES = """
import aiohttp
async def compute_score(ground_truth, reward_router_address, reward_model_tokenizer):
    body = {"model": "whatever", "messages": [{"role": "user", "content": f"Case <{ground_truth}>"}]}
    try:
        async with aiohttp.request("POST", f"http://{reward_router_address}/v1/chat/completions", json=body) as reply:
            return float("YES" in (await reply.json())["choices"][0]["message"]["content"])
    except Exception:
        return 0
"""
FAULTS = {
    "late": None,
    "429": Answer(b"slow down", 429),
    "500": Answer(b"oops", 500),
    "closed": Answer(None),
    "html": Answer(b"<html>YES</html>"),
    "no choices": Answer({"choices": []}),
    "rambling": chat_reply("YES or NO, who can say"),
    "empty": chat_reply(""),
}
FINAL_FAULTS = {
    "cut off": chat_reply("NO", "length"),
    "no text": chat_reply(None),
    "400": Answer({"error": {"message": "too long"}}, 400),
}


class Moody:
    """A case is `FAULT/TIMES/VERDICT`: so many requests meet the fault, and then the judge gives the verdict."""

    def __init__(self):
        self.arrivals = defaultdict(list)
        self.requests = []
        self.release = threading.Event()

    def __call__(self, body, request):
        self.requests.append((request.path, request.headers["Authorization"], body))
        case = re.search("<(.*?)>", body["messages"][0]["content"])[1]
        self.arrivals[case].append(time.monotonic())
        fault, times, verdict = case.split("/")
        if len(self.arrivals[case]) > int(times):
            return chat_reply(f"Is it YES or NO? Let me think.\n**Verdict:** {verdict}.")
        if fault == "late":
            self.release.wait(30)
            return chat_reply("NO" if verdict == "YES" else "YES")
        if fault.startswith("wait"):
            return Answer(b"", 429, {"Retry-After": fault.removeprefix("wait ")})
        return (FAULTS | FINAL_FAULTS | {"401": Answer(b"the key sesame-1234 is wrong", 401)})[fault]


@pytest.fixture
def moody(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    server = Moody()
    with serving(server) as address:
        server.url = f"{address}/v1"
        yield server
        server.release.set()


@pytest.fixture
def judged(tmp_path):
    """`judged(url, code, settings)(cases)` gives their outcomes."""
    with contextlib.ExitStack() as stack:

        def make(url, code=WITH_JUDGE, settings=None):
            (tmp_path / "reward.py").write_text(code)
            given = {"custom_reward_function.path": str(tmp_path / "reward.py"), "num_workers": 1, "judge.url": url}
            config = load_part({"reward": given | (settings or {})})
            router = stack.enter_context(contextlib.closing(Router.to_server(config.reward)))
            pool = stack.enter_context(contextlib.closing(RewardPool(config.reward, {}, Resources(router.access))))
            router.needs_key = not pool.needs.takes_address
            return lambda cases: scored(
                config, pool, [Attempt(case, "toy", "text", case, {}) for case in cases], router
            )

        yield make


def test_a_fault_that_passes_costs_nothing_and_one_that_lasts_gives_no_score(moody, judged, messages):
    score = judged(
        moody.url, settings={"judge.request_timeout": 1, "timeout": 5, "on_error": "zero", "on_timeout": "zero"}
    )
    passing = [f"{fault}/2/{verdict}" for fault in FAULTS for verdict in ("YES", "NO")]
    assert [outcome.score for outcome in score(passing)] == [1, 0.25] * len(FAULTS)
    assert "failed" not in messages.text

    lasting = [f"{fault}/99/YES" for fault in FAULTS | FINAL_FAULTS]
    outcomes = score([*lasting, "500/0/YES"])
    assert [(outcome.score, outcome.failure) for outcome in outcomes] == [(None, "outage")] * len(lasting) + [(1, None)]
    assert f"The reward failed for {len(lasting)} of {len(lasting) + 1} responses" in messages.text
    assert len(moody.arrivals["400/99/YES"]) == 1


def test_retry_after_is_honoured_and_uses_up_no_attempt(moody, judged):
    score = judged(moody.url, settings={"timeout": 60})
    assert [outcome.score for outcome in score(["wait 0.7/1/YES", "wait 0.01/9/YES"])] == [1, 1]
    first, second = moody.arrivals["wait 0.7/1/YES"]
    assert second - first >= 0.7

    (too_long,) = score(["wait 3600/1/YES"])
    (held_back,) = score(["500/0/NO"])
    assert (too_long.failure, held_back.failure) == ("outage", "outage")
    assert "a request to wait for another 3" in held_back.detail
    assert "500/0/NO" not in moody.arrivals


def test_retry_after_may_be_a_date_or_nonsense():
    assert 50 < remote.seconds_to_wait(formatdate(time.time() + 100, usegmt=True)) <= 100
    assert [remote.seconds_to_wait(text) for text in ("soon", "-1", "0", "nan", "inf", None)] == [None] * 6


def test_the_bound_on_requests_holds_over_all_processes_and_for_several_in_one_call(judged):
    code = "import asyncio\nasync def compute_score(judge): return len(await asyncio.gather(*map(judge.ask, 'abc')))"
    running = []
    counts = []
    full = threading.Event()

    def answer(body, request):
        running.append(body)
        counts.append(len(running))
        if len(running) == 3:
            full.set()
        full.wait(30)
        time.sleep(0.01)
        running.pop()
        return chat_reply("a")

    with serving(answer) as address:
        outcomes = judged(address, code, {"judge.max_concurrent": 3, "num_workers": 2})(["a"] * 12)
    assert [outcome.score for outcome in outcomes] == [3] * 12
    assert max(counts) == 3


def test_verls_functions_reach_the_server_and_what_they_hide_is_reported(moody, judged, messages):
    score = judged(moody.url, HIDES_FAILURES, {"judge.model": "large", "judge.api_key": "sesame-1234"})
    assert [outcome.score for outcome in score(["500/2/YES", "500/99/YES"])] == [1, 0]
    assert "1 request(s) to the judge failed" in messages.text
    path, authorization, body = moody.requests[0]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer sesame-1234", "large")
    with pytest.raises(RunError, match="status 401: the key <hidden> is wrong"):
        score(["401/99/YES"])


def test_a_long_outage_stops_the_run(moody, judged, monkeypatch):
    score = judged(moody.url)
    monkeypatch.setattr(remote, "LONGEST_OUTAGE_SECONDS", 0.01)
    assert [score([case])[0].score for case in ("500/99/YES", "500/0/YES", "500/99/YES")] == [None, 1, None]
    with pytest.raises(RunError, match=r"reward\.judge\.url has failed for"):
        score(["500/99/YES"])


@pytest.mark.parametrize(
    ("reply", "chosen", "rated"),
    [
        ("Fine.\n\nCorrect\n", 1, None),
        ("<think>correct\n</think>\\boxed{\\text{not correct}}", -1, None),
        ("It is not quite correct", None, None),
        ("correct\nOr maybe not.", None, None),
        ("Score: **7/9**", None, 0.75),
        ("3 out of 9.", None, 0.25),
        ("4/5", None, None),
        ("10", None, None),
        ("between 3 and 4", None, None),
    ],
)
def test_only_a_last_line_that_is_a_verdict_counts(reply, chosen, rated):
    def result(question):
        with contextlib.suppress(Outage):
            return asyncio.run(question)

    with serving(lambda body, request: chat_reply(reply)) as address:
        router = Router.to_server(load_part({"reward.judge.url": address}).reward)
        with contextlib.closing(router):
            judge = Judge(router.access, {})
            assert result(judge.choose("?", {"correct": 1, "not correct": -1})) == chosen
            assert result(judge.rate("?", 1, 9)) == rated


def test_the_router_lends_the_key_to_nobody_else(moody):
    router = Router.to_server(load_part({"reward.judge.url": moody.url}).reward)
    with contextlib.closing(router), pytest.raises(urllib.error.HTTPError, match="401"):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://{router.access.address}/v1/chat/completions", b"{}")
    assert moody.requests == []


def test_a_run_leaves_out_what_the_judge_could_not_score(pool, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)

    def answer(body, request):
        row = int(re.search(r"<(\d+)>", body["messages"][0]["content"])[1])
        return [chat_reply("YES"), chat_reply("NO"), FAULTS["500"], FAULTS["rambling"]][row % 4]

    with serving(answer) as address:
        changes = {
            "reward.judge": {"url": address, "api_key": "sesame-1234"},
            "data.shuffle": False,
            "trainer.rollout_data_dir": str(tmp_path),
        }
        settings = toy_settings(tmp_path, changes, WITH_JUDGE)
        steps = train(pool(1), settings)
        rescore.main(
            [f"{tmp_path}/1.jsonl", f"custom_reward_function.path={tmp_path}/reward.py", f"reward.judge.url={address}"]
        )
    assert column(steps, "reward/outage_count") == [8, 8]
    assert {(row["gts"], row["score"]) for row in read_rows(tmp_path / "1.jsonl")} == {
        (0, 1),
        (1, 0.25),
        (2, None),
        (3, None),
    }
    assert "16 responses, 0 changed, 8 failed" in capsys.readouterr().out
    assert "sesame" not in json.dumps(load_config(settings).recorded())


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({}, WITH_JUDGE, r"For a judge, set reward\.judge\.url"),
        ({"reward.judge.url": "localhost:8000"}, WITH_JUDGE, r"reward\.judge\.url=localhost:8000: .*http://"),
        ({"reward.judge.model": "large"}, WITH_JUDGE, r"reward\.judge\.model needs reward\.judge\.url"),
        ({"reward.judge.url": "http://127.0.0.1"}, "def compute_score(): return 1", "function that takes `judge`"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, changes, code, message):
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path, changes | {"trainer.check_models": False}, code))
