"""A script for the sandbox: call one function of a solution, and print its result as JSON.

Its input is JSON, with `solution`, `name` and `arguments`. It is never told what the result should be.
"""

import contextlib
import json
import sys
from types import ModuleType
from typing import Any

# Solutions in LeetCode's style count on these.
MODULES = ("string", "re", "collections", "heapq", "bisect", "copy", "math", "itertools", "functools", "typing")
FURTHER_IMPORTS = "import datetime, io, json, operator, random, statistics, sys\nfrom builtins import pow\n"


def as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


def main() -> None:
    test = json.load(sys.stdin)
    solution = sys.modules["solution"] = ModuleType("solution")
    names = vars(solution)
    for module in MODULES:
        exec(f"from {module} import *", names)
    exec(f"import {', '.join(MODULES)}\n{FURTHER_IMPORTS}", names)
    imported = names.get(test["name"])
    sys.setrecursionlimit(100_000)
    with contextlib.redirect_stdout(sys.stderr):
        exec(compile(test["solution"], "solution.py", "exec"), names)
        function = names.get(test["name"])
        if function is imported:
            function = getattr(names["Solution"](), test["name"])
        result = function(*test["arguments"])  # type: ignore[misc]
    print(json.dumps(result, default=as_json))


if __name__ == "__main__":
    main()
