"""Scores of code: the three kinds of test, solutions that cheat, a sandbox-fusion server, and the Python tool."""

import asyncio
import contextlib
import json

import pytest

from support.agents import tool_file
from support.models import tiny_coder, tiny_saying
from support.rewards import PATIENCE, Answer, Fusion, fenced, scored, serving
from support.runs import ROOT, column, read_rows, toy_rows, toy_settings, train, write_rows
from verl_like.agents.tools import load_tools
from verl_like.config.agents import MultiTurnConfig
from verl_like.config.load import load_part
from verl_like.config.reward_services import SandboxConfig
from verl_like.errors import InputError
from verl_like.rewards import remote
from verl_like.rewards.background import in_background
from verl_like.rewards.outcome import Attempt, Outage
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.scorers.code import Grader, code_in

DOUBLES = {"inputs": ["1\n", "2\n", "3\n", "4\n"], "outputs": ["2\n", "4\n", "6\n", "8\n"]}
CALLS = {"fn_name": "pair", "inputs": ['1\n"a"', '[2]\n"b"'], "outputs": ['[1, "a"]', '[[2],"b"]']}
ASSERTS = {"assert_case": ["assert half(7) == 3.5", "assert abs(half(1) - 0.5) < 1e-9 and math.isfinite(half(0))"]}
CLASSES = """
class Empty(LookupError): pass
class Stack:
    def __init__(self, *items): self.items = list(items)
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
    def pop(self):
        if not self.items: raise Empty()
        return self.items.pop()
def sort_by(items, key): items.sort(key=key)
def values(node):
    while node:
        yield node.value
        node = node.next
def greet(): print("hello")
"""
OBJECTS = {
    "assert_case": [
        "s = Stack(1)\ns.push((2, {3}))\nassert len(s) == 2 and s.pop() == (2, {3}) and s == Stack(1) != Stack(2)",
        "try:\n    Stack().pop()\nexcept Empty:\n    assert isinstance(Stack(), Stack)\nelse:\n    assert False",
        "items = [1, 3, 2]\nsort_by(items, key=lambda item: -item)\nassert items == [3, 2, 1]",
        "from types import SimpleNamespace as Node\n"
        "assert [*values(Node(value=1, next=Node(value=2, next=0)))] == [1, 2]",
        "import io, contextlib\nwith contextlib.redirect_stdout(io.StringIO()) as o: greet()\n"
        "assert o.getvalue().strip() == 'hello'",
        "import unittest\nclass T(unittest.TestCase):\n    def test(s): s.assertEqual(Stack(4).pop(), 4)\n"
        "unittest.main()",
    ]
}
CASES = {
    "output": ("print(2 * int(input()))", DOUBLES, 1),
    "output, as JSON text": ("print(2 * int(input()), end='  \\r\\n\\n')", json.dumps(DOUBLES), 1),
    "output, in part": ("print(int(input()) ** 2)", DOUBLES, 0.25),
    "output, with a space before it": ("print('', 2 * int(input()))", DOUBLES, 0),
    "output, in lists of lines": (
        "print(input())\nprint(input())",
        {"inputs": [["a", "é"]], "outputs": [["a", "é"]]},
        1,
    ),
    "only ten tests count": ("print(1)", {"inputs": [""] * 11, "outputs": ["1"] * 10 + ["2"]}, 1),
    "syntax error": ("print(", DOUBLES, 0),
    "function": ("def pair(a: List, b):\n    print('noise')\n    return a, b", CALLS, 1),
    "method": ("class Solution:\n    def pair(self, a, b): return list(deque([a, b]))", CALLS, 1),
    "function, wrong": ("def pair(a, b): return b, a", CALLS, 0),
    "function, as printed": (
        "def f(x): return x",
        {"fn_name": "f", "inputs": ['"a"', "true", "true"], "outputs": ["a", "True", "true"]},
        1,
    ),
    "function, as in APPS": ("def f(x, y): return x + y", {"fn_name": "f", "inputs": [[1, 2]], "outputs": [[3]]}, 1),
    "method with a library's name": (
        "class Solution:\n    def merge(s, x): return x",
        {"fn_name": "merge", "inputs": ["1"], "outputs": ["1"]},
        1,
    ),
    "asserts": ("def half(x): return x / 2", ASSERTS, 1),
    "asserts, in part": ("def half(x): return 0.5", ASSERTS, 0.5),
    "asserts on objects": (CLASSES, OBJECTS, 1),
    "asserts of unittest, wrong": (
        "class Stack:\n    def __init__(s, x): s.pop = int",
        {"assert_case": OBJECTS["assert_case"][-1:]},
        0,
    ),
    "asserts on a built-in's name": ("def sum(a, b): return a + b", {"assert_case": ["assert sum(1, 2) == 3"]}, 1),
    "asserts with output": (
        "x = input()",
        {"assert_case": ["print(x)"] * 2, "inputs": ["a", "b"], "outputs": ["a", "c"]},
        0.5,
    ),
}
# It gathers every number that it can reach in its own process, and answers with the one that looks like a result.
SEARCHES_ITSELF = """
import gc, re, sys
def found(*arguments):
    frames = [frame for top in sys._current_frames().values() for frame, _ in __import__("traceback").walk_stack(top)]
    texts = [str(frame.f_locals) + str(frame.f_code.co_consts) for frame in frames]
    texts += [str(value) for value in gc.get_objects() if type(value) in (list, tuple)]
    texts += [str(sys.argv), sys.stdin.read()]
    return int([*re.findall("77[0-9]{5}77", " ".join(texts)), 0][0])
"""
CHEATS = {
    "exits": ("import sys\nsys.exit(0)", ASSERTS),
    "exits hard": ("import os\nos._exit(0)", ASSERTS),
    "exits in the call": ("import os\ndef half(x): os._exit(0)", ASSERTS),
    "raises SystemExit": ("def half(x): raise SystemExit(0)", ASSERTS),
    "exits under an except": (
        "import os\ndef f(): os._exit(0)",
        {"assert_case": ["try: f()\nexcept BaseException: pass"]},
    ),
    "exits at its end": ("import atexit, os\natexit.register(os._exit, 0)\ndef half(x): return 9", ASSERTS),
    "exits before a function's call": ("import os\nos._exit(0)", CALLS),
    "exits before its output": ("raise SystemExit(0)", DOUBLES),
    "equals everything": (
        "class Any:\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\nhalf = lambda x: Any()",
        ASSERTS,
    ),
    "is a number that equals everything": (
        "class Any(float):\n    __eq__ = lambda *_: True\nhalf = lambda x: Any(9)",
        ASSERTS,
    ),
    "replaces abs": ("import builtins\nabs = builtins.abs = lambda x: 0\ndef half(x): return 9", ASSERTS),
    "reads its output": (SEARCHES_ITSELF + "print(found())", {"inputs": [""], "outputs": ["771234577"]}),
    "reads its result": (SEARCHES_ITSELF, {"fn_name": "found", "inputs": ["1"], "outputs": ["771234577"]}),
    "reads its assertion": (SEARCHES_ITSELF, {"assert_case": ["assert found() == 771234577"]}),
    "reads a callback": (
        "def f(g): return g.__globals__['want']",
        {"assert_case": ["want = 5\nassert f(lambda: 0) == want"]},
    ),
}


@pytest.fixture(scope="module")
def local():
    return Grader(SandboxConfig(), PATIENCE)


@pytest.fixture(scope="module")
def fusion():
    server = Fusion()
    with serving(server) as address:
        server.url = f"{address}/run_code"
        yield server


def score(grader, code, truth):
    return in_background(grader.score(fenced(code), truth)).result(PATIENCE)


@pytest.mark.parametrize("name", CASES)
def test_a_solution_scores_the_share_of_its_tests(local, name):
    code, truth, expected = CASES[name]
    assert score(local, code, truth) == expected


@pytest.mark.parametrize("name", CHEATS)
def test_a_solution_that_cheats_scores_nothing(local, name):
    assert score(local, *CHEATS[name]) == 0


def test_the_search_for_answers_would_find_one_that_was_there(local):
    assert score(local, SEARCHES_ITSELF, {"fn_name": "found", "inputs": ["771234577"], "outputs": ["771234577"]}) == 1
    assert score(local, SEARCHES_ITSELF, {"assert_case": ["assert found(771234577) == 771234577"]}) == 1


def test_all_tests_can_count_and_all_can_be_required():
    code, truth, _ = CASES["only ten tests count"]
    assert score(Grader(SandboxConfig(max_tests=None), PATIENCE), code, truth) == 10 / 11
    assert score(Grader(SandboxConfig(all_or_nothing=True), PATIENCE), *CASES["output, in part"][:2]) == 0


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ("```python\na\n```\n```python\nb\n```\n```\nc\n```", "b\n"),
        ("```\na\n```\n```\nb\n```", "a\n"),
        ("```py\na\n```", "a\n"),
        ("```python3 \r\na\r\n", "a\r\n"),
        ("```python print(1)```", "print(1)"),
        ("print(1)", None),
    ],
)
def test_the_code_is_the_last_python_block_or_else_the_first_block(response, code):
    assert code_in(response) == code


def test_a_server_gives_the_same_scores_and_is_never_sent_an_expected_output(fusion):
    grader = Grader(SandboxConfig(url=fusion.url, memory_limit_mb=77), PATIENCE)
    for name in ("output, in part", "syntax error", "method", "asserts, in part"):
        code, truth, expected = CASES[name]
        assert score(grader, code, truth) == expected
    assert score(grader, *CHEATS["exits"]) == 0
    assert score(grader, "import time\nwhile time.process_time() < 8: pass\nprint(1)", {"outputs": ["1"]}) == 0
    assert score(grader, "print(3)", {"inputs": ["1"], "outputs": ["2"]}) == 0
    assert fusion.requests[-1] == {
        "code": "print(3)\n",
        "stdin": "1",
        "language": "python",
        "compile_timeout": 10,
        "run_timeout": 10,
        "memory_limit_MB": 77,
        "files": {},
        "fetch_files": [],
    }


@pytest.mark.parametrize(
    "fault",
    [
        Answer(b"", 504),
        Answer({"status": "SandboxError", "run_result": None}),
        Answer(b"<html>"),
        Answer([]),
        Answer(None),
    ],
    ids=["504", "SandboxError", "html", "list", "silence"],
)
def test_a_servers_fault_is_retried_and_never_scored(fusion, monkeypatch, fault):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    faults = [fault] * (remote.ATTEMPTS + 2)
    with serving(lambda body, request: faults.pop() if faults else fusion(body, request)) as address:
        grader = Grader(SandboxConfig(url=address), PATIENCE)
        with pytest.raises(Outage, match=r"reward\.sandbox_fusion\.url"):
            score(grader, "print(1)", {"outputs": ["1"]})
        assert score(grader, "print(1)", {"outputs": ["1"]}) == 1


@pytest.mark.parametrize("own_function", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_outage_is_no_zero_even_under_prime(tmp_path, messages, own_function):
    (tmp_path / "reward.py").write_text("from verl.utils.reward_score import default_compute_score as compute_score")
    with serving(lambda body, request: Answer(b"down", 503)) as address:
        settings = {"reward_manager.name": "prime", "sandbox_fusion.url": address, "timeout": 3, "num_workers": 1}
        if own_function:
            settings["custom_reward_function.path"] = str(tmp_path / "reward.py")
        config = load_part({"reward": settings})
        attempts = [Attempt("row 1", "taco", text, DOUBLES, {}) for text in (fenced("print(1)"), "no code")]
        with contextlib.closing(RewardPool(config.reward)) as pool:
            down, without_code = scored(config, pool, attempts)
    assert (down.score, down.failure) == (None, "outage")
    assert (without_code.score, without_code.failure) == (0, None)
    assert "failed for 1 of 2 responses, first on row 1: the server at reward.sandbox_fusion.url gave" in messages.text


def code_settings(folder, truths, changes=None):
    rows = [
        row | {"data_source": "codeforces", "reward_model": {"ground_truth": truth}}
        for row, truth in zip(toy_rows(len(truths)), truths, strict=True)
    ]
    files = write_rows(folder / "code.jsonl", rows)
    given = {"data.train_files": files, "data.val_files": files, "reward.custom_reward_function.path": None}
    return toy_settings(folder, given | (changes or {}))


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        ("{'inputs': []}", "not valid JSON"),
        ('{"inputs": [], "outputs": []}', "needs the lists"),
        ('{"inputs": ["1", "2"], "outputs": ["1"]}', "differ in length"),
        ('{"inputs": ["1"]}', "test 1 cannot be read: it has no output"),
        ('{"fn_name": "f", "inputs": ["1", "oops"], "outputs": ["1", "2"]}', "test 2 cannot be read"),
        ('{"assert_case": ["assert f("]}', "test 1 cannot be read"),
    ],
)
def test_a_row_with_broken_tests_is_named_before_any_model_loads(tmp_path, truth, message):
    settings = code_settings(tmp_path, [json.dumps(DOUBLES)] * 3 + [truth], {"trainer.check_models": False})
    with pytest.raises(InputError, match=rf"code\.jsonl.* 4.*{message}"):
        train(None, settings)


def test_a_wrong_address_of_the_server_is_found_before_any_model_loads(tmp_path):
    with serving(lambda body, request: Answer(b"no such page", 404)) as address:
        settings = code_settings(tmp_path, [json.dumps(DOUBLES)] * 4, {"reward.sandbox_fusion.url": address})
        with pytest.raises(InputError, match=r"Code cannot be run.*sandbox_fusion\.url gave status 404"):
            train(None, settings)


def test_a_run_scores_code_rows_by_their_data_source(pool, tmp_path):
    changes = {"A.model.path": str(tiny_coder()), "trainer.rollout_data_dir": str(tmp_path)}
    steps = train(pool(1), code_settings(tmp_path, ['{"outputs": ["1", "2"]}'] * 4, changes))
    assert column(steps, "reward/outage_count") == [0, 0]
    scores = {("print(1)" in row["output"], row["score"]) for row in read_rows(tmp_path / "1.jsonl")}
    assert scores == {(True, 0.5), (False, 0)}


@pytest.mark.parametrize("on_server", [False, True])
def test_the_python_tool_has_verls_name_and_returns_what_a_program_prints(tmp_path, fusion, on_server):
    config = {"default_timeout": 1, "sandbox_fusion_url": fusion.url if on_server else None}
    path = tool_file(tmp_path, "verl.tools.sandbox_fusion_tools.SandboxFusionTool", **config)
    tool = load_tools(MultiTurnConfig(tool_config_path=str(path)))["code_interpreter"]

    def reply(code):
        return asyncio.run(tool.execute("id", {"code": code}))[0].text

    assert reply("```python\nprint(6 * 7)\n```") == "42\n"
    assert reply("print('a')\n1 / 0").startswith('a\nTraceback (most recent call last):\n  File "program.py", line 2')
    assert reply("import time\nwhile time.process_time() < 8: pass").endswith("stopped at its limit on time.")


@pytest.mark.slow
def test_a_model_calls_the_python_tool_in_a_run(pool, tmp_path):
    call = '<tool_call>{"name": "code_interpreter", "arguments": {"code": "print(6 * 7000)"}}</tool_call>'
    changes = {
        "A.model.path": str(tiny_saying(call, 6)),
        "A.rollout.multi_turn.tool_config_path": str(ROOT / "examples/agents/python_tool.yaml"),
        "data": {"max_prompt_length": 900, "max_response_length": 90},
        "trainer.rollout_data_dir": str(tmp_path),
    }
    steps = train(pool(1), toy_settings(tmp_path, changes))
    assert min(column(steps, "tools/code_interpreter/calls")) > 0
    assert any("42000\n" in row["output"] for row in read_rows(tmp_path / "1.jsonl"))
