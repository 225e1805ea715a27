"""Chats in the forms that the ecosystem writes, in each type of file, for prompts and supervised examples alike."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.templates import call, example_texts, prompt_texts, template, turn
from verl_like.errors import InputError

SCHEMA = {"name": "f", "parameters": {"properties": {"x": {"default": None}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CLEAN = [
    turn("system", "S"),
    turn("user", "Q"),
    turn("assistant", "", reasoning_content="R", tool_calls=[call(x=1)]),
    turn("tool", '{"y": 2}'),
    turn("assistant", "A"),
]
SEEN = (
    f"<|system|>{json.dumps(TOOLS)}<|end|><|system|>S<|end|>\n<|user|>Q<|end|>\n"
    '<|assistant|>«<think>R</think><call>f{"x": 1}</call><|end|>»\n<|tool|><reply>{"y": 2}</reply><|end|>\n'
    "<|assistant|>«A<|end|>»\n"
)
FORMS = {
    "clean": {"messages": CLEAN, "tools": TOOLS},
    "a log of OpenAI's": {
        "messages": [
            turn("developer", [{"type": "text", "text": "S"}]),
            turn("user", [{"type": "text", "text": "Q"}]),
            turn("assistant", None, reasoning="R", refusal=None, tool_calls=[call(as_text=True, x=1) | {"id": "1"}]),
            turn("tool", [{"type": "text", "text": '{"y": 2}'}], tool_call_id="1"),
            turn("assistant", None, refusal="A", tool_calls=[], function_call=None),
        ],
        "tools": [{"type": "function", "function": SCHEMA | {"strict": None}}],
    },
    "an older log": {
        "messages": [
            *CLEAN[:2],
            turn("assistant", None, thinking="R", function_call=call(as_text=True, x=1)["function"]),
            turn("function", {"y": 2}, name="f"),
            CLEAN[-1],
        ],
        "functions": [SCHEMA],
    },
    "the Responses API": {
        "messages": [
            CLEAN[0],
            turn("user", [{"type": "input_text", "text": "Q"}], type="message"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"x": 1}'},
            {"type": "function_call_output", "call_id": "1", "output": '{"y": 2}'},
            turn("assistant", [{"type": "output_text", "text": "A"}]),
        ],
        "tools": TOOLS,
    },
    "a logged request": {"messages": {"model": "m", "messages": CLEAN, "tools": TOOLS}},
    "ShareGPT": {
        "messages": [
            {"from": "system", "value": "S"},
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}', "reasoning": "R"},
            {"from": "observation", "value": '{"y": 2}'},
            {"from": "gpt", "value": "A"},
        ],
        "tools": json.dumps(TOOLS),
    },
    "reasoning as a part": {
        "messages": [
            *CLEAN[:2],
            turn("assistant", [{"type": "thinking", "thinking": "R"}], tool_calls=json.dumps([call(x=1)])),
            *CLEAN[3:],
        ],
        "tools": TOOLS,
    },
    "each item as text": {"messages": list(map(json.dumps, CLEAN)), "tools": list(map(json.dumps, TOOLS))},
    "encoded twice": {"messages": json.dumps(json.dumps(CLEAN)), "tools": TOOLS},
}


def as_text(row, encode=json.dumps):
    return {name: value if isinstance(value, str) else encode(value) for name, value in row.items()}


def saved(folder, row, kind):
    path = folder / f"row.{kind.split()[-1]}"
    if kind == "jsonl":
        path.write_text(json.dumps(row))
    elif kind == "text in jsonl":
        path.write_text(json.dumps(as_text(row)))
    elif kind == "text in parquet":
        pq.write_table(pa.Table.from_pylist([as_text(row)]), path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, as_text(row, repr if kind == "Python in csv" else json.dumps).values()])
    return path


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_chat_reads_alike_in_each_type_of_file(tmp_path, form, messages):
    as_prompt = SEEN.replace("«", "").replace("»", "") + "<|assistant|>"
    for kind in ("jsonl", "text in jsonl", "text in parquet", "csv", "Python in csv"):
        path = saved(tmp_path, FORMS[form], kind)
        assert example_texts(tmp_path, path) == [SEEN], kind
        assert prompt_texts(tmp_path, path, prompt_key="messages") == [as_prompt], kind
    assert "drops" not in messages.text


@pytest.mark.parametrize("habit", ["reads only strings", "shows all"])
def test_text_parts_reach_a_template_as_their_text(tmp_path, habit):
    parts = [{"type": "text", "text": "Name a "}, {"type": "text", "text": "walrus."}]
    assert prompt_texts(tmp_path, [{"prompt": [turn("user", parts)]}], habit) == [
        "<|user|>Name a walrus.<|end|>\n<|assistant|>"
    ]


def test_a_template_gets_texts_and_calls_in_the_form_that_it_reads(tmp_path):
    row = {"messages": [turn("user", "Q"), turn("assistant", "", tool_calls=[call(x="é")])]}
    joins_arguments = template(
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}</s>"
    )
    flat_calls = template("{% for c in m.tool_calls %}{{ c.name }}{{ c.arguments | tojson }}{% endfor %}</s>")
    for habit in (joins_arguments, flat_calls):
        assert example_texts(tmp_path, [row], habit) == ['<|user|>Q<|end|>\n<|assistant|>«f{"x": "é"}</s>»']
    only_parts = template(other="{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert prompt_texts(tmp_path, [{"prompt": [turn("user", "Q")]}], only_parts) == ["Q<|assistant|>"]


def test_values_of_arrows_json_type_are_decoded(tmp_path):
    contents = pa.array(['"Q"', '[{"type": "text", "text": "A"}]'], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)}), tmp_path / "rows.parquet")
    assert example_texts(tmp_path, tmp_path / "rows.parquet") == ["<|user|>Q<|end|>\n<|assistant|>«A<|end|>»\n"]


def test_the_layouts_of_trl_and_the_weights_of_openai(tmp_path):
    context = [turn("user", "1"), turn("assistant", "2"), turn("user", "3")]
    answer = turn("assistant", "4")
    only_the_last = "<|user|>1<|end|>\n<|assistant|>2<|end|>\n<|user|>3<|end|>\n<|assistant|>«4<|end|>»\n"
    for row, expected in [
        ({"prompt": context, "completion": [answer]}, only_the_last),
        ({"prompt": json.dumps(context), "completion": json.dumps([answer])}, only_the_last),
        ({"prompt": context, "completion": {"choices": [{"message": answer}]}}, only_the_last),
        ({"question": context, "answer": 4}, only_the_last),
        ({"conversations": [context[0], context[1] | {"weight": 0}, context[2], answer]}, only_the_last),
        ({"prompt": "The sky is", "completion": " blue."}, "<s>The sky is« blue.</s>»"),
        ({"text": "The sky is blue.</s>"}, "<s>«The sky is blue.</s>»"),
    ]:
        assert example_texts(tmp_path, [row]) == [expected]


def test_a_rows_options_reach_the_template(tmp_path):
    habit = template(start="{{ 'on' if enable_thinking else 'off' }}")
    rows = [{"prompt": [turn("user", "Q")], "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    assert [text[:2] for text in prompt_texts(tmp_path, rows, habit)] == ["on", "of"]
    rows = [{"question": "Q", "answer": "A", "enable_thinking": cell} for cell in ("True", "False")]
    assert [text[:2] for text in example_texts(tmp_path, rows, habit)] == ["on", "of"]


@pytest.mark.parametrize("prompt", ['{"a": 1}', '[{"name": "Ann", "role": "admin"}]', "[1, 2] + [3]", "{'role' is"])
def test_a_prompt_about_json_stays_text(tmp_path, prompt):
    for kind in ("jsonl", "csv"):
        assert prompt_texts(tmp_path, saved(tmp_path, {"prompt": prompt}, kind)) == [f"<s>{prompt}"]


def test_a_chat_that_pandas_printed_without_commas_is_refused_with_that_cause(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"prompt": CLEAN[:2]}]), tmp_path / "rows.parquet")
    pytest.importorskip("pandas").read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "rows.csv")
    with pytest.raises(InputError, match=r"rows.csv, line 2: the column 'prompt' .* to_csv .* without the commas"):
        prompt_texts(tmp_path, tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": json.dumps(CLEAN)[:-9]}, "the column 'prompt' holds a chat as text .* not valid JSON"),
        ({"prompt": CLEAN, "tools": json.dumps(TOOLS)[:-1]}, "the column 'tools' cannot be decoded"),
        ({"prompt": CLEAN, "tools": [5]}, "the column 'tools' must be a list of schemas"),
        ({"prompt": [turn("user", [{"type": "input_audio"}])]}, "message 1 .* part of the type 'input_audio'"),
        ({"prompt": [turn("user", [{"type": "text"}])]}, "message 1 .* a part without a text"),
        ({"prompt": [turn("user", float("nan"))]}, "message 1 .* no text as its content"),
        ({"prompt": [turn("assistant", "", tool_calls=[{"id": "1"}])]}, "message 1 .* a tool call without a name"),
    ],
)
def test_a_chat_that_cannot_be_read_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: {message}"):
        prompt_texts(tmp_path, [row])
