"""Miniature chat templates, each with a habit of a published one, and rows as the model sees them."""

import json
from functools import cache

from support.models import new_folder, write_tokenizer
from support.runs import write_rows
from verl_like.config.data import DataConfig
from verl_like.config.sft import SftDataConfig
from verl_like.data.examples import Examples
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer

SPECIAL = ["<|end|>", "<|call|>", "<|return|>"]
ADDED = ["<think>", "</think>", "<call>", "</call>", "<reply>", "</reply>"]

TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
FIRST_CALL = "<call>{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
ANSWER = "{{ m.content.split('</think>')[-1] }}"
LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)


def template(
    turn=REASONING + "{{ m.content }}" + CALLS + "<|end|>\n",
    reply="<|tool|><reply>{{ m.content }}</reply><|end|>\n",
    other="<|{{ m.role }}|>{{ m.content }}<|end|>\n",
    start=TOOLS,
    header="<|assistant|>",
    opening="",
    ending="",
):
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{header}{turn}"
        f"{{% elif m.role == 'tool' %}}{reply}{{% else %}}{other}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header}{opening}{{% else %}}{ending}{{% endif %}}"
    )


TEMPLATES = {
    "shows all": template(),
    "reads only strings": template(other="<|{{ m.role }}|>{{ m.content if m.content is string }}<|end|>\n"),
    "drops earlier reasoning": template(
        "{% if loop.index0 > ns.last %}" + REASONING + "{{ m.content }}{% else %}" + ANSWER + "{% endif %}"
        + CALLS + "<|end|>\n",
        start=TOOLS + LAST_QUESTION,
    ),
    "cuts all reasoning": template(ANSWER + CALLS + "<|end|>", opening="<think>\n"),
    "knows no tools": template("{{ m.content }}<|end|>\n", reply="", start="", ending="</s>"),
    "closes no turn": template(
        "{{ m.content }}" + CALLS, "<|tool|><reply>{{ m.content }}</reply>", "<|{{ m.role }}|>{{ m.content }}"
    ),
    "shows a call or a text": template(
        "{% if 'tool_calls' in m %}" + FIRST_CALL + "{% else %}{{ m.content | trim }}{% endif %}<|end|>",
        "<|tool|>{{ m.content | tojson }}<|end|>",
    ),
    "has channels": template(
        "{% if m.thinking and loop.last %}{{ m.thinking }}<|end|><|assistant|>{% endif %}{% if m.tool_calls %}"
        + FIRST_CALL + "<|call|>{% else %}{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}",
        "{% if loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
        "{% endif %}<|tool|>{{ m.content }}<|end|>",
    ),
    "has no header": template(header="", other="[{{ m.role }}]{{ m.content }}[/]"),
    "has no special tokens": template(
        "{{ m.content }}{% for c in m.tool_calls %} {{ c.name }} {{ c.arguments }};{% endfor %}\n\n",
        "Tool: {{ m.content }}\n\n",
        "{{ m.role }}: {{ m.content }}\n\n",
        start="",
        header="Bot: ",
    ),
}  # fmt: skip


@cache
def tokenizer_for(habit):
    """A base model's: `</s>` is its only stop token. `habit` may also be a template."""
    folder = new_folder("template")
    write_tokenizer(folder, TEMPLATES.get(habit, habit), SPECIAL, ADDED)
    return Tokenizer(folder)


def turn(role, content, **more):
    return {"role": role, "content": content} | more


def call(name="f", as_text=False, **arguments):
    return {
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments) if as_text else arguments},
    }


def file_of(folder, rows):
    return write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)


def prompt_texts(folder, rows, habit="shows all", **settings):
    """`rows` may also be a file."""
    tokenizer = tokenizer_for(habit)
    prompts = Prompts(DataConfig(train_files=file_of(folder, rows), **settings), tokenizer, "train")
    return [tokenizer.decode(prompts[index].ids.tolist(), True) for index in range(len(prompts))]


def example_texts(folder, rows, habit="shows all", **settings):
    """Each example's text, with what is trained between « and »."""
    tokenizer = tokenizer_for(habit)
    examples = Examples(SftDataConfig(train_files=file_of(folder, rows), **settings), tokenizer, "train")
    return [with_marks(tokenizer, examples[index]) for index in range(len(examples))]


def with_marks(tokenizer, example):
    edges = (example.mask[1:] != example.mask[:-1]).nonzero()[0] + 1
    bounds = zip([0, *edges], [*edges, len(example.ids)], strict=True)
    stretches = [tokenizer.decode(example.ids[start:end].tolist(), True) for start, end in bounds]
    return "".join(f"«{text}»" if index % 2 else text for index, text in enumerate(stretches))
