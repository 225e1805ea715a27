"""Tool calls in each family's own format: reading them, telling the format from the template, and replying."""

import json
from typing import get_args

import pytest
from jinja2 import Environment

from support.episodes import Stage, text_of
from support.models import new_folder, write_tokenizer
from support.templates import template, tokenizer_for
from verl_like.agents.formats.parser import FORMATS, format_of_template
from verl_like.config.agents import ToolFormat
from verl_like.data.tokenizer import Tokenizer

DSML = "\uff5cDSML\uff5c"
TYPES = {"say": "string", "count": "integer", "exact": "boolean", "items": "array"}
PARAMETERS = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}, "required": ["say"]}
SCHEMAS = [{"type": "function", "function": {"name": "probe", "parameters": PARAMETERS}}]

NAME = "{{ c.function.name }}"
AS_JSON = "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"


def each_argument(text):
    return "{% for k, v in c.function.arguments.items() %}" + text + "{% endfor %}"


FUNCTION = (
    f"\n<function={NAME}>\n" + each_argument(f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n") + "</function>\n"
)
# How a template writes the call `c`.
CALLS = {
    "hermes": '<tool_call>\n{"name": "' + NAME + '", "arguments": ' + AS_JSON + "}\n</tool_call>",
    "qwen3_coder": f"<tool_call>{FUNCTION}</tool_call>",
    "seed": f"<seed:tool_call>{FUNCTION}</seed:tool_call>",
    "llama3_json": '{"name": "' + NAME + '", "parameters": ' + AS_JSON + "}",
    "gpt-oss": f" to=functions.{NAME}<|channel|>commentary json<|message|>{AS_JSON}",
    "glm": f"<tool_call>{NAME}\n"
    + each_argument(f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{VALUE}</arg_value>\n")
    + "</tool_call>",
    "minimax": f'<minimax:tool_call>\n<invoke name="{NAME}">\n'
    + each_argument(f'<parameter name="{{{{ k }}}}">{VALUE}</parameter>\n')
    + "</invoke>\n</minimax:tool_call>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    + f"{AS_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek_v4": f'<{DSML}tool_calls>\n<{DSML}invoke name="{NAME}">\n'
    + each_argument(
        f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{VALUE}</{DSML}parameter>\n'
    )
    + f"</{DSML}invoke>\n</{DSML}tool_calls>",
    "gemma4": f"<|tool_call>call:{NAME}{{{{ '{{' }}}}"
    + each_argument(
        '{{ k }}:{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v | tojson }}{% endif %}{{ "," if not loop.last }}'
    )
    + "}<tool_call|>",
}
SPECIAL = ["<|end|>", "<|call|>", "<|observation|>", "<tool_call|>", "<|eom_id|>"]


def tokenizer_of(name, ending="</s>", **parts):
    turn = "{{ m.content }}{% for c in m.tool_calls %}" + CALLS[name] + "{% endfor %}" + ending
    parts = {"reply": "<|tool|>{{ m.content }}</s>"} | parts
    folder = new_folder("format")
    write_tokenizer(folder, template(turn, **parts), SPECIAL)
    return Tokenizer(folder)


def written(name, **arguments):
    """A call of the tool `probe`."""
    environment = Environment()
    environment.filters["tojson"] = json.dumps
    call = {"id": "functions.probe:0", "function": {"name": "probe", "arguments": arguments}}
    return environment.from_string(CALLS[name]).render(c=call)


def read(name, text):
    """None stands for a malformed call."""
    calls = FORMATS[name].calls_in(text, "", SCHEMAS)
    return [call.function and (call.function.name, call.function.arguments) for call in calls]


def test_each_value_of_the_setting_has_a_format():
    assert set(get_args(ToolFormat)) == set(FORMATS)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "say", ["two\nlines", "18", 'a "b" {c: d}, \\n', "<think>", "</tool_call></function>", "x < 1 and y > 2", "\u00e9"]
)
def test_a_call_is_read_as_it_was_meant(name, say):
    arguments = {"say": say, "count": 3, "exact": False, "items": [1, "a"]}
    assert read(name, written(name, **arguments)) == [("probe", arguments)]


@pytest.mark.parametrize("name", CALLS)
def test_the_template_tells_the_format_and_an_episode_runs_in_it(tmp_path, name):
    tokenizer = tokenizer_of(name)
    assert format_of_template(tokenizer) == name
    (episode,) = Stage(tmp_path, tokenizer=tokenizer).episodes([written(name, say="hello"), "done"])
    calling, reply, last = episode.messages
    assert calling["content"] == ""
    assert calling["tool_calls"][0]["function"] == {"name": "probe", "arguments": {"say": "hello"}}
    assert reply["content"] == "hello"
    assert reply.get("tool_call_id") == ("functions.probe:0" if name == "kimi" else None)
    assert last["content"] == "done"


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"llama3_json", "gpt-oss"}))
def test_calls_in_reasoning_are_not_made_and_those_after_it_are(name):
    one = written(name, say="one")
    two = written(name, say="two")
    assert read(name, f"<think>{one}</think>First {two} then {one}") == [
        ("probe", {"say": "two"}),
        ("probe", {"say": "one"}),
    ]


ANALYSIS = "<|channel|>analysis<|message|>Perhaps <|start|>assistant to=functions.other<|message|>{}<|end|>"
HARMONY_CALL = '<|start|>assistant<|channel|>commentary to=functions.probe <|constrain|>json<|message|>{"say": "a"}'
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"
SAY_A = ("probe", {"say": "a"})


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen3_coder", "<tool_call><function=probe><parameter=say>a", [SAY_A]),
        ("qwen3_coder", written("qwen3_coder", say="\n  a\n"), [("probe", {"say": "\n  a\n"})]),
        (
            "qwen3_coder",
            written("qwen3_coder", say="null", count="many", exact="perhaps", other="3"),
            [("probe", {"say": None, "count": "many", "exact": False, "other": "3"})],
        ),
        ("qwen3_coder", written("qwen3_coder"), [("probe", {})]),
        ("qwen3_coder", "<tool_call>probe</tool_call>", [None]),
        ("qwen3_coder", "I could write <tool_call> here.", []),
        ("seed", written("seed", other=" [1] ", say=" a "), [("probe", {"other": [1], "say": "a"})]),
        ("glm", "<tool_call>probe</tool_call>", [("probe", {})]),
        ("glm", '<tool_call>{"name": "probe"}</tool_call>', [None]),
        (
            "minimax",
            '<minimax:tool_call><invoke name="a"></invoke><invoke name="b"></invoke></minimax:tool_call>',
            [("a", {}), ("b", {})],
        ),
        ("kimi", KIMI % ("call_probe_1", "{}"), [("probe", {})]),
        ("kimi", KIMI % ("call_1", '{"say": "a"}'), [SAY_A]),
        ("kimi", KIMI % ("functions.other:0", "{}"), [("other", {})]),
        ("kimi", KIMI % ("functions.probe:0", "{") + "<|tool_calls_section_end|>", [None]),
        ("gemma4", '<|tool_call>call:probe{say:<|"|>a<|"|>}', [SAY_A]),
        ("gemma4", "<|tool_call>call:probe{say:a}<tool_call|>", [None]),
        ("gemma4", f"<|channel>thought\n{written('gemma4')}<channel|>", []),
        ("gpt-oss", ANALYSIS + HARMONY_CALL, [SAY_A]),
        ("gpt-oss", ANALYSIS + HARMONY_CALL[:-1], [None]),
        ("llama3_json", "<|python_tag|>" + "; ".join([written("llama3_json", say="a")] * 2), [SAY_A, SAY_A]),
        ("llama3_json", "<|python_tag|>print(1)", [None]),
        ("llama3_json", '{"name": "Ada", "born": 1815}', []),
        ("llama3_json", "For example: " + written("llama3_json"), []),
    ],
)
def test_what_models_also_write(name, text, calls):
    assert read(name, text) == calls


def test_the_channels_of_gpt_oss_become_fields_of_the_message():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    assert FORMATS["gpt-oss"].message(text) == {"content": "Four.", "reasoning_content": "Hm."}


@pytest.mark.parametrize("name", ["qwen3_coder", "llama3_json", "glm"])
def test_a_prompt_may_ask_any_model_for_hermes_unless_a_format_is_set(tmp_path, name):
    script = [written("hermes", say="a"), "done"]
    (episode,) = Stage(tmp_path, tokenizer=tokenizer_of(name)).episodes(script)
    assert [call.result for call in episode.calls] == ["ok"]
    (episode,) = Stage(tmp_path, tokenizer=tokenizer_of(name), format=name).episodes(script)
    assert "ok" not in [call.result for call in episode.calls]


def test_a_formats_stop_token_ends_the_turn(tmp_path):
    tokenizer = tokenizer_of("gemma4")
    stage = Stage(tmp_path, tokenizer=tokenizer)
    list(stage.episodes(["done"]))
    (request,) = stage.requests
    assert tokenizer.backend.convert_ids_to_tokens(list(request.sampling.stop_token_ids)) == ["<tool_call|>"]


def test_a_template_that_needs_the_call_names_the_tool_in_its_reply(tmp_path):
    reply = (
        "{% if not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
        "<|tool|>from {{ loop.previtem.tool_calls[0].function.name }}: {{ m.content }}<|end|>"
    )
    tokenizer = tokenizer_of("gpt-oss", "{{ '<|call|>' if m.tool_calls else '</s>' }}", reply=reply)
    (episode,) = Stage(tmp_path, tokenizer=tokenizer).episodes([written("gpt-oss", say="a"), "done"])
    replied = episode.token_ids[~episode.mask].tolist()
    assert tokenizer.decode(replied, special_tokens=True) == "<|tool|>from probe: a<|end|><|assistant|>"
    assert text_of(episode).endswith("done</s>")


def test_a_template_that_takes_the_id_from_the_call_gets_the_models_id(tmp_path):
    reply = "<|tool|>{{ loop.previtem.tool_calls[0].id if loop.previtem.tool_calls }}: {{ m.content }}</s>"
    tokenizer = tokenizer_of("kimi", reply=reply)
    (episode,) = Stage(tmp_path, tokenizer=tokenizer).episodes([written("kimi", say="a"), "done"])
    assert "<|tool|>functions.probe:0: a</s>" in text_of(episode, False)


def test_an_unknown_format_is_named_at_the_start(tmp_path, messages):
    Stage(tmp_path, tokenizer=tokenizer_of("glm"))
    assert "unknown format" not in messages.text
    Stage(tmp_path, tokenizer=tokenizer_for("shows all"))
    assert "unknown format" in messages.text
