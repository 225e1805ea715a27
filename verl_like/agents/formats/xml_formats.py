"""Formats in which each argument stands between tags of its own, as plain text."""

import json
import re
from collections.abc import Callable
from typing import Any

from transformers.utils.chat_parsing import parse_response

from verl_like.agents.formats.base import CallFormat, FunctionCall, Schemas, parameters_by_tool


def _element(start: str, attributes: str, end: str) -> str:
    """A regular expression for an element and its text. It gives up at the next `start`, so a search stays linear."""
    return f"{start}{attributes}((?:(?!{start}).)*?){end}"


class Qwen3Coder(CallFormat):
    """transformers reads the arguments, and gives each the type that the tool's schema asks for."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    form = "<function=NAME><parameter=KEY>VALUE</parameter></function>"
    value = _element("<parameter=", r"[^>\n]+>", "</parameter>")
    may_stay_open = True

    function = r"<function=(?P<name>[^>\n]+)>"
    argument = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)"
    # `</function>` within a value is text.
    function_end = r"</function>(?=\s*(?:<function=|\Z))"

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        field = {
            "open_pattern": self.function,
            "close_pattern": self.function_end,
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": self.argument},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
        template = {"start_anchor": self.opening, "fields": {"calls": field}}
        typed_by = self._schemas_for_types(schemas)
        parsed = parse_response(body, template, prefix="", tools=typed_by).get("calls", [])
        return [_call(each["function"]["name"], each["function"]["arguments"], schemas, self._value) for each in parsed]

    def _schemas_for_types(self, schemas: Schemas) -> list[Any]:
        return schemas

    def _value(self, value: Any, declared_type: Any) -> Any:
        """verl's two rules beyond those of transformers."""
        if value == "null":
            return None
        return value is True if declared_type == "boolean" else value


class Seed(Qwen3Coder):
    opening = "<seed:tool_call>"
    closing = "</seed:tool_call>"

    def _schemas_for_types(self, schemas: Schemas) -> list[Any]:
        return []

    def _value(self, value: Any, declared_type: Any) -> Any:
        return _json_or_text(value, declared_type)


class Glm(CallFormat):
    opening = "<tool_call>"
    closing = "</tool_call>"
    form = "NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    value = _element("<arg_value>", "", "</arg_value>")
    stop_tokens = ("<|observation|>",)

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        name = body.partition("<arg_key>")[0].strip()
        if not re.fullmatch(r"[\w.-]+", name):
            return []
        arguments = re.findall(r"<arg_key>([^<]*)</arg_key>\s*" + self.value, body, re.DOTALL)
        return [_call(name, dict(arguments), schemas, _json_or_text)]


class MiniMax(CallFormat):
    opening = "<minimax:tool_call>"
    closing = "</minimax:tool_call>"
    form = '<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>'
    value = _element("<parameter ", 'name="([^"]*)">', "</parameter>")

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        invocations = re.findall(_element("<invoke ", 'name="([^"]*)">', "</invoke>"), body, re.DOTALL)
        return [
            _call(name, dict(re.findall(self.value, inside, re.DOTALL)), schemas, _json_or_text)
            for name, inside in invocations
        ]


DSML = "\uff5cDSML\uff5c"  # between full-width bars


class DeepSeekV4(CallFormat):
    opening = f"<{DSML}tool_calls>"
    closing = f"</{DSML}tool_calls>"
    form = f'a {DSML}invoke with a name, in which each {DSML}parameter with string="false" holds JSON'
    value = _element(f"<{DSML}parameter ", 'name="([^"]*)" string="(true|false)">', f"</{DSML}parameter>")

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        invocation = _element(f"<{DSML}invoke ", 'name="([^"]*)">', f"</{DSML}invoke>")
        functions = []
        for name, inside in re.findall(invocation, body, re.DOTALL):
            written = re.findall(self.value, inside, re.DOTALL)
            arguments = {key: text if is_string == "true" else json.loads(text) for key, is_string, text in written}
            functions.append(FunctionCall(name, arguments))
        return functions


def _call(name: str, written: dict[str, Any], schemas: Schemas, read: Callable[[Any, Any], Any]) -> FunctionCall:
    """`read` makes an argument from its value as written, and from its type in the schema."""
    properties = parameters_by_tool(schemas).get(name, {}).get("properties") or {}
    arguments = {key: read(value, properties.get(key, {}).get("type")) for key, value in written.items()}
    return FunctionCall(name, arguments)


def _json_or_text(text: str, declared_type: Any) -> Any:
    """A tool that asks for a string gets one, even if it looks like a number."""
    text = text.strip()
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if declared_type == "string" and not isinstance(value, str) else value
