"""Functions in the caller's memory, packed for the processes that will call them."""

import contextlib
import functools
import inspect
import sys
import sysconfig
import typing
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from verl_like.errors import InputError, summary
from verl_like.user_code import GIVEN_PREFIX, GivenCode

Function = Callable[..., Any]


def named(functions: Sequence[Any], argument: str) -> dict[str, Function]:
    """By names that are fit for metrics. A function without one of its own is called after the `argument`."""
    by_name: dict[str, Function] = {}
    for number, function in enumerate(functions, 1):
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"{argument} must be a function or a list of functions, not {type(function).__name__}.")
        name = getattr(getattr(function, "func", function), "__name__", "")  # `func` is a partial's
        if not name.isidentifier():
            name = argument
        while name in by_name:
            name = f"{name}_{number}"
        by_name[name] = function
    return by_name


def as_tool(function: Function, name: str) -> Function:
    """A plain function with the mark of `function_tool`. The caller's own is left as it is."""
    from verl_like.agents.tools import function_tool

    def call(**arguments: Any) -> Any:
        return function(**arguments)

    async def call_async(**arguments: Any) -> Any:
        return await function(**arguments)

    described = getattr(function, "func", function)
    tool: Any = functools.wraps(described)(call_async if inspect.iscoroutinefunction(function) else call)
    tool.__name__ = name
    signature = inspect.signature(function)
    fixed = getattr(function, "keywords", {})  # what a partial has fixed is not for the model to choose
    tool.__signature__ = signature.replace(parameters=[p for p in signature.parameters.values() if p.name not in fixed])
    try:  # the names in postponed annotations do not travel with a function
        hints = typing.get_type_hints(described)
    except (NameError, TypeError) as error:
        raise InputError(f"tools: the type hints of {name} cannot be read: {summary(error)}") from None
    tool.__annotations__ = {key: hint for key, hint in hints.items() if key in tool.__signature__.parameters}
    return tool if hasattr(tool, "as_tool") else function_tool(tool)


def pack(functions: Mapping[str, Function], label: str, for_other_nodes: bool) -> GivenCode:
    """Closures and what a script or a notebook defines are copied. Anything else is imported where it is used.

    Other nodes may lack the user's own modules, so those are copied too if they can be.
    """
    code = GivenCode(GIVEN_PREFIX + label)
    code.call_id = uuid.uuid4().hex
    if for_other_nodes:
        with contextlib.suppress(Exception), _copied(_own_modules(functions)):
            code.pickled = cloudpickle.dumps(dict(functions))
            return code
    try:
        code.pickled = cloudpickle.dumps(dict(functions))
    except Exception as error:
        raise InputError(_why_not(functions, label, error)) from None
    return code


def _own_modules(functions: Mapping[str, Function]) -> list[ModuleType]:
    """Those in the current folder, or beside the script or one of the functions, that no package has installed."""
    installed = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    homes = [sys.modules.get("__main__"), *map(inspect.getmodule, functions.values())]
    folders = [Path.cwd(), *(file.parent for file in map(_file_of, homes) if file)]
    own = []
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if file is None or name != module.__name__ or {"site-packages", "dist-packages"}.intersection(file.parts):
            continue
        if any(map(file.is_relative_to, folders)) and not any(map(file.is_relative_to, installed)):
            own.append(module)
    return own


def _file_of(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None  # getattr would wake a lazy module
    return Path(file) if isinstance(file, str) and file.endswith(".py") else None


@contextlib.contextmanager
def _copied(modules: list[ModuleType]) -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in already:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _why_not(functions: Mapping[str, Function], label: str, error: Exception) -> str:
    culprit = "something that it uses"
    name = next((name for name, function in functions.items() if not _can_be_copied(function)), label)
    function = inspect.unwrap(functions[name]) if name in functions else None
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        for variable, value in {**used.globals, **used.nonlocals}.items():
            if not _can_be_copied(value):
                culprit = f"the variable `{variable}`"
                break
    return (
        f"{label}: {name} runs in another process, and {culprit} cannot be copied there ({summary(error)}). Create "
        "such an object, a client or a lock for instance, inside the function."
    )


def _can_be_copied(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
