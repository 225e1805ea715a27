"""The hermes format: each call is a JSON object between `<tool_call>` and `</tool_call>`."""

import json
import re
from typing import Any

from verl_like.agents.guard import BadCall


def calls_in(text: str) -> list[str]:
    return re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)


def parsed(call: str) -> tuple[str, dict[str, Any]]:
    """The tool's name and its arguments."""
    try:
        found = json.loads(call)
        name, arguments = found["name"], found.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return name, arguments
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise BadCall('a call must be a JSON object with a "name", and an object of "arguments"')
