"""A script for the sandbox: run a test's assertions on a solution. The exit code is 0 only if the test ran to its end.

Its input is JSON, with `solution`, `test` and `stdin`. The solution runs in a second process, which is forked before
that is read. So it cannot see the test, end it early, or fake its exit code. Plain data crosses between the two as a
copy, and any other object as a `Proxy`, which equals no plain data.
"""

import ast
import builtins
import collections
import contextlib
import ctypes
import decimal
import fractions
import importlib
import io
import json
import operator
import os
import socket
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

SET_DUMPABLE = 4
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque, bytes, bytearray)}
NUMBERS = {kind.__name__: kind for kind in (complex, fractions.Fraction, decimal.Decimal)}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, *arguments, **keywords: function(*arguments, **keywords),
    **{function.__name__: function for function in (getattr, setattr, len, iter, next, bool, str, repr, hash)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "neg")},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
# Between a proxy and plain data, these would let a solution agree with whatever the test expects.
BETWEEN_PROXIES = ("eq", "lt", "le", "add", "sub", "mul", "truediv")


class Proxy:
    """An object of the other process."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)


def forwarding(operation: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *arguments: Any, **keywords: Any) -> Any:
        if operation in BETWEEN_PROXIES and not isinstance(arguments[0], Proxy):
            return NotImplemented
        return vars(self)["_peer"].ask(operation, [self, *arguments], keywords)

    return method


class Peer:
    """The other process. While either waits for an answer, it answers the other's questions."""

    def __init__(self, channel: socket.socket, is_trusted: bool) -> None:
        self._stream = channel.makefile("rw")
        self._is_trusted = is_trusted
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Proxy] = {}

    def ask(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        self.send({"operation": operation, "arguments": self.encode(arguments), "keywords": self.encode(keywords)})
        answer = self.next_answer()
        sys.stdout.write(answer["printed"])
        for ours, theirs in zip(arguments, self.decode(answer["arguments"]), strict=True):
            copy_changes(ours, theirs)
        if "raised" in answer:
            raise self.decode(answer["raised"])
        return self.decode(answer["returned"])

    def next_answer(self) -> Any:
        while True:
            try:
                message = json.loads(self._stream.readline())
            except (OSError, ValueError):
                os._exit(1)  # it has ended, and no `except` of the test may pass over that
            if "operation" not in message:
                return message
            self._answer(message)

    def send(self, message: Any) -> None:
        try:
            print(json.dumps(message), file=self._stream, flush=True)
        except OSError:
            os._exit(1)

    def encode(self, value: Any) -> Any:
        if isinstance(value, Proxy):
            return ["yours", vars(value)["_number"]]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, int | float | str):
            return ["plain", value]
        if isinstance(value, dict):
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        for name, kind in COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self.encode(item) for item in value]]
        for name, number_kind in NUMBERS.items():
            if isinstance(value, number_kind):
                return [name, str(value)]
        if isinstance(value, Exception):
            return ["exception", [built_in_base(type(value)), str(value)]]
        if isinstance(value, type) and issubclass(value, Exception):
            return ["exception class", built_in_base(value)]
        if not self._is_trusted and isinstance(value, CodeType | FrameType | ModuleType):
            raise TypeError("a solution may not look into its test")
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def decode(self, encoded: Any) -> Any:
        kind, content = encoded
        if kind == "plain":
            return content
        if kind == "dict":
            return {self.decode(key): self.decode(item) for key, item in content}
        if kind in COLLECTIONS:
            return COLLECTIONS[kind](map(self.decode, content))
        if kind in NUMBERS:
            return NUMBERS[kind](content)
        if kind == "exception":
            error_class = exception_class(content[0])
            return error_class.__new__(error_class, content[1])
        if kind == "exception class":
            return exception_class(content)
        if kind == "yours":
            return self._lent[content]
        return self._borrowed.setdefault(content, Proxy(self, content))

    def _answer(self, question: dict[str, Any]) -> None:
        name = question["operation"]
        arguments = self.decode(question["arguments"])
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                if not self._is_trusted and name in ("getattr", "setattr") and arguments[1].startswith("__"):
                    raise AttributeError(arguments[1])
                operation = getattr(operator, name) if name in BETWEEN_PROXIES else OPERATIONS[name]
                answer = {"returned": self.encode(operation(*arguments, **self.decode(question["keywords"])))}
            except Exception as error:
                answer = {"raised": self.encode(error)}
        self.send(answer | {"arguments": self.encode(arguments), "printed": printed.getvalue()})


def copy_changes(ours: Any, theirs: Any) -> None:
    """A function may work on its argument in place."""
    if isinstance(ours, list):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)


def built_in_base(error_class: type) -> str:
    return next(base.__name__ for base in error_class.__mro__ if base.__module__ == "builtins")


def exception_class(name: str) -> type[Exception]:
    """Never `SystemExit`."""
    found = getattr(builtins, name)
    return found if issubclass(found, Exception) else Exception


def be_the_solution(test: Peer) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        given = test.next_answer()
        sys.stdin = io.TextIOWrapper(io.BytesIO(given["stdin"].encode()))
        module = sys.modules["solution"] = ModuleType("solution")
        exec(compile(given["solution"], "solution.py", "exec"), vars(module))
        sys.stdout.flush()
        test.send({"names": list(vars(module)), "module": test.encode(module)})
        test.next_answer()
    finally:
        os._exit(1)


def names_for(test: ast.Module, solution: Any, defined: list[str]) -> dict[str, Any]:
    """What the test uses of the solution. That cannot replace `abs` or `math`, unless such a name is the task."""
    used = {node.id for node in ast.walk(test) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    owners = [node.value for node in ast.walk(test) if isinstance(node, ast.Attribute)]
    modules = {owner.id for owner in owners if isinstance(owner, ast.Name)} & sys.stdlib_module_names
    names: dict[str, Any] = {"__name__": "__main__"}
    for name in modules:
        with contextlib.suppress(ImportError):
            names[name] = importlib.import_module(name)
    wanted = used.intersection(defined) - modules - {"__name__"}
    for name in (wanted - set(dir(builtins))) or wanted:
        names[name] = getattr(solution, name)
    return names


def main() -> None:
    for operation in (*OPERATIONS, *BETWEEN_PROXIES):
        setattr(Proxy, f"__{operation}__", forwarding(operation))
    ctypes.CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)  # the solution cannot read this process through /proc
    tests_end, solutions_end = socket.socketpair()
    if os.fork() == 0:
        tests_end.close()
        be_the_solution(Peer(solutions_end, is_trusted=True))
    solutions_end.close()
    solution = Peer(tests_end, is_trusted=False)
    given = json.load(sys.stdin)
    solution.send({"solution": given["solution"], "stdin": given["stdin"]})
    loaded = solution.next_answer()
    test = ast.parse(given["test"])
    module = ModuleType("__main__")
    vars(module).update(names_for(test, solution.decode(loaded["module"]), loaded["names"]))
    script = sys.modules["__main__"]
    sys.modules["__main__"] = module  # where `unittest.main()` looks
    try:
        exec(compile(test, "test.py", "exec"), vars(module))
    finally:
        sys.modules["__main__"] = script


if __name__ == "__main__":
    main()
