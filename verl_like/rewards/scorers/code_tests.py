"""The tests in a row's ground truth: the program that each one runs, and whether its result passes."""

import ast
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from verl_like.rewards.outcome import plain
from verl_like.rewards.sandbox.programs import Program, Result


@dataclass(frozen=True)
class OutputTest:
    """The solution reads standard input. Spaces at the ends of lines and empty lines at the end do not count."""

    stdin: str
    expected: str

    def program(self, solution: str) -> Program:
        return Program(solution, self.stdin)

    def passes(self, result: Result) -> bool:
        return result.succeeded and _lines(result.stdout) == _lines(self.expected)


@dataclass(frozen=True)
class FunctionTest:
    name: str
    arguments: list[Any]
    accepted: list[Any]  # the ways to read the expected output

    def program(self, solution: str) -> Program:
        given = {"solution": solution, "name": self.name, "arguments": self.arguments}
        return Program(_script("function_test.py"), json.dumps(given))

    def passes(self, result: Result) -> bool:
        try:
            returned = json.loads(result.stdout)
        except (ValueError, RecursionError):
            return False
        as_printed = returned if isinstance(returned, list | dict) else str(returned)
        return result.succeeded and (returned in self.accepted or as_printed in self.accepted)


@dataclass(frozen=True)
class AssertTest:
    code: str
    stdin: str
    expected: str | None

    def program(self, solution: str) -> Program:
        given = {"solution": solution, "test": self.code, "stdin": self.stdin}
        return Program(_script("assert_test.py"), json.dumps(given))

    def passes(self, result: Result) -> bool:
        return result.succeeded and (self.expected is None or _lines(result.stdout) == _lines(self.expected))


Test = OutputTest | FunctionTest | AssertTest


def tests_of(ground_truth: Any, most: int | None) -> list[Test]:
    """The first `most`. Raises ValueError with what is wrong."""
    truth = _parsed(ground_truth)
    columns = {name: truth[name] for name in ("inputs", "outputs", "assert_case") if truth.get(name)}
    if not columns or not all(isinstance(column, list) for column in columns.values()):
        raise ValueError("it needs the lists `inputs` and `outputs`, or the list `assert_case`")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its lists differ in length: {lengths}")
    tests = []
    for index in range(max(lengths.values()))[:most]:
        entry = {name: column[index] for name, column in columns.items()}
        try:
            tests.append(
                _test(truth.get("fn_name"), entry.get("inputs"), entry.get("outputs"), entry.get("assert_case"))
            )
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"test {index + 1} cannot be read: {error}") from None
    return tests


def _parsed(ground_truth: Any) -> Mapping[str, Any]:
    if not isinstance(ground_truth, str):
        truth = plain(ground_truth)
    else:
        try:
            truth = json.loads(ground_truth)
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(truth, Mapping):
        raise ValueError("it is not a dict, or the JSON text of one")
    return truth


def _test(function_name: str | None, given: Any, expected: Any, assertions: Any) -> Test:
    if assertions and _text(assertions).strip():
        with warnings.catch_warnings(action="ignore"):
            ast.parse(_text(assertions))
        return AssertTest(_text(assertions), _text(given), None if expected in (None, "") else _text(expected))
    if expected is None:
        raise ValueError("it has no output and no assertion")
    if function_name:
        return FunctionTest(function_name, _arguments(given), _readings(expected))
    return OutputTest(_text(given), _text(expected))


def _text(value: Any) -> str:
    """Some data sets hold a text as the list of its lines."""
    if value is None:
        return ""
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _arguments(given: Any) -> list[Any]:
    """A text has the JSON of one argument on each line."""
    if isinstance(given, list):
        return given
    return [json.loads(line) for line in _text(given).split("\n") if line.strip()]


def _readings(expected: Any) -> list[Any]:
    """A text is the result as it is printed, or its JSON. APPS and TACO wrap a result in a list."""
    if isinstance(expected, list) and len(expected) == 1:
        return [expected, expected[0]]
    if not isinstance(expected, str):
        return [expected]
    try:
        return [expected.rstrip("\n"), json.loads(expected)]
    except ValueError:
        return [expected.rstrip("\n")]


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


@cache
def _script(name: str) -> str:
    return (files("verl_like.rewards.sandbox") / name).read_text("utf-8")
