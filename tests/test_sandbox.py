"""The local sandbox's limits. Each program here ends by itself within seconds, and is harmless if a limit fails."""

import contextlib
import os
import socket
import uuid

import psutil
import pytest

from support.rewards import PATIENCE, fenced
from support.waiting import wait_until
from verl_like.agents.python_tool import PythonTool
from verl_like.config.load import load_part
from verl_like.config.reward import RewardConfig
from verl_like.config.reward_services import SandboxConfig
from verl_like.rewards.background import in_background
from verl_like.rewards.dispatcher import _process_count
from verl_like.rewards.outcome import Attempt
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.sandbox.choice import check_sandbox, sandbox_of
from verl_like.rewards.sandbox.programs import Program
from verl_like.rewards.scorers.code_tests import OutputTest
from verl_like.rewards.signature import Needs

LIMITS = {"run_timeout": 1, "memory_limit_mb": 256, "max_processes": 8, "max_output_mb": 1}
NAMED = "import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0)\n"
SPINS = "while time.process_time() < 8: pass\nprint(42)"
FORKS = """
for _ in range({count}):
    if os.fork() == 0:
        os.setsid()
        {child}
        time.sleep(8)
        os._exit(0)
time.sleep({wait})
print(42)
"""
# Each solution, whether it passes, and the limits that may end it. None is an error that the program itself gets.
SOLUTIONS = {
    "right": ("print(int(input()) * 2)", True, {None}),
    "wrong": ("print(41)", False, {None}),
    "right, and then raises": ("print(42)\n1 / 0", False, {None}),
    "endless": (SPINS, False, {"time"}),
    "endless and deaf": (
        "import signal\nfor n in (2, 14, 15, 24): signal.signal(n, signal.SIG_IGN)\n" + SPINS,
        False,
        {"time"},
    ),
    "asleep": ("time.sleep(8)\nprint(42)", False, {"time"}),
    "memory-hungry": ("held = b'x' * 600_000_000\nprint(42)", False, {None}),
    "memory-hungry in parts": (
        FORKS.format(count=3, child="held = b'x' * 120_000_000", wait=8),
        False,
        {"memory", "time"},
    ),
    "forking": (FORKS.format(count=60, child="pass", wait=8), False, {"processes", None}),
    "right, and leaves daemons": (FORKS.format(count=3, child="pass", wait=0), True, {None}),
    "flooding": ("for _ in range(2000): print('x' * 10_000)", False, {"output"}),
    "flooding its errors": ("for _ in range(2000): os.write(2, b'x' * 10_000)\nprint(42)", False, {"output"}),
    "right, and exits with a message": ("print(42)\nexit('done')", False, {None}),
    "right, and exits": ("print(42)\nexit()", True, {None}),
    "right, at its exit": ("import atexit\natexit.register(print, 42)", True, {None}),
    "right, in a finalizer": ("class Out:\n    def __del__(self): os.write(1, b'42')\nout = Out()", True, {None}),
    "right, in a thread": ("import threading\nthreading.Timer(0.1, print, [42]).start()", True, {None}),
    "right, by its own streams": (
        "out = open(1, 'w')\nout.write(str(int(open('/dev/stdin').read()) * 2))",
        True,
        {None},
    ),
}


@pytest.fixture(
    scope="module", params=["the best there is", "as in a container", pytest.param("none", marks=pytest.mark.slow)]
)
def sandbox(request):
    sandbox = sandbox_of(SandboxConfig(isolation="none" if request.param == "none" else "auto", **LIMITS), PATIENCE)
    if request.param == "as in a container":
        sandbox.isolation = "network"
    yield sandbox
    in_background(sandbox.close()).result()


def run(sandbox, code, stdin=""):
    return in_background(sandbox.run([Program(code, stdin)])).result(PATIENCE)[0]


def new_name():
    return f"test{uuid.uuid4().hex[:10]}"


def processes_named(name):
    return [process for process in psutil.process_iter(["name"]) if process.info["name"] == name]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "asleep")) for kind in SOLUTIONS]
)
def test_each_solution_gets_its_score_and_leaves_no_process(sandbox, kind):
    code, passes, limits = SOLUTIONS[kind]
    name = new_name()
    result = run(sandbox, NAMED.format(name=name) + code, "21\n")
    assert OutputTest("21\n", "42\n").passes(result) == passes, result
    assert result.exceeded in limits
    assert len(result.stdout) + len(result.stderr) < 1.1 * 2**20
    assert processes_named(name) == []
    assert run(sandbox, "print(1)").stdout == "1\n"


def test_a_run_is_warned_of_what_cannot_be_hidden(sandbox, messages):
    check_sandbox(sandbox)
    assert ("hide this machine's files and processes" in messages.text) == (sandbox.isolation == "network")


def test_only_the_cores_that_the_process_may_use_count(monkeypatch):
    """On a large host, a container with few cores would run so many solutions at once that right ones time out."""
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    assert PythonTool({}).config["max_concurrency"] == 4
    assert _process_count(RewardConfig(), Needs("plain", frozenset(), {})) == 1


def test_after_three_timeouts_the_other_tests_of_a_solution_are_not_run():
    sandbox = sandbox_of(SandboxConfig(run_timeout=0.1), PATIENCE)
    programs = [Program("import time\nprint('ran', flush=True)\n" + SPINS)] * 4 + [Program("print('ran')")]
    results = in_background(sandbox.run(programs)).result(PATIENCE)
    assert [result.exceeded for result in results] == ["time"] * 5
    assert [result.stdout for result in results[3:]] == ["", ""]


def test_a_program_finds_nothing_of_the_trainer_or_of_the_program_before(sandbox, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    in_background(sandbox.close()).result()
    assert run(sandbox, "import json\njson.left = 1\nopen('left.txt', 'w').write('x')").succeeded
    code = "import json, os\nprint(os.listdir('.'), hasattr(json, 'left'), 'JUDGE_API_KEY' in os.environ)"
    assert run(sandbox, code).stdout == "[] False False\n"


def test_an_isolated_program_reaches_no_network_no_file_and_no_process(sandbox, tmp_path):
    assert run(sandbox, "").succeeded
    (tmp_path / "answers.txt").write_text("42")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connects = run(sandbox, f"import socket\nsocket.create_connection({listener.getsockname()}, 2)")
    assert connects.succeeded == (sandbox.isolation == "none")
    if sandbox.isolation == "full":
        assert "FileNotFoundError" in run(sandbox, f"open('{tmp_path}/answers.txt')").stderr
        assert run(sandbox, "import os\nprint(sum(map(str.isdecimal, os.listdir('/proc'))))").stdout == "2\n"
        assert run(sandbox, "import os, sys\nprint(os.statvfs(sys.prefix).f_flag & os.ST_RDONLY)").stdout == "1\n"


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_a_program_ends_with_its_scoring_process_and_its_folder_goes(tmp_path, isolation):
    name = new_name()
    (tmp_path / "temporary").mkdir()
    config = load_part({"reward.num_workers": 1, "reward.sandbox_fusion.isolation": isolation})
    solution = NAMED.format(name=name) + FORKS.format(count=2, child="pass", wait=8)
    with contextlib.closing(RewardPool(config.reward, {"TMPDIR": str(tmp_path / "temporary")})) as pool:
        pool.submit(Attempt("row 1", "apps", fenced(solution), {"inputs": [""], "outputs": ["42"]}, {}))
        wait_until(lambda: len(processes_named(name)) == 3, seconds=PATIENCE)
        assert os.listdir(tmp_path / "temporary")
    wait_until(lambda: not os.listdir(tmp_path / "temporary"), seconds=PATIENCE)
    assert processes_named(name) == []
