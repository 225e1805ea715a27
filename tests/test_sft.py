"""Supervised fine-tuning: which tokens are trained, and that a step is a plain transformers step."""

import shutil
import sys

import pytest
import torch
import transformers

from support.batches import assert_equal
from support.models import TEMPLATE, tiny
from support.runs import (
    Command,
    arguments_of,
    column,
    fine_tune,
    parse_steps,
    read_rows,
    saved_tensors,
    toy_rows,
    toy_settings,
    train,
    write_rows,
)
from support.templates import turn
from support.vision import pictured_rows, tiny_vlm
from verl_like.config.sft import load_sft_config
from verl_like.data.examples import Examples
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.plain import image_arguments, plain_model

# It adds a system prompt, and drops the reasoning of all turns before the last question.
REASONING = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}<|system|>Be good.</s>\n{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}[{{ call.name }}]{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chats(count):
    return [
        {
            "messages": [
                turn("user", f"Q{i}"),
                turn("assistant", "a" * (i + 1)),
                *[turn("user", "?"), turn("assistant", "b")] * (i % 2),
            ]
        }
        for i in range(count)
    ]


def sft_settings(folder, changes=None):
    return {
        "model.path": str(tiny()),
        "engine.dtype": "float32",
        "optim.lr": 1e-3,
        "data.train_files": write_rows(folder / "train.jsonl", chats(8)),
        "data.train_batch_size": 2,
        "trainer.total_epochs": 2,
        "trainer.default_local_dir": str(folder / "sft"),
    } | (changes or {})


def examples_of(folder, rows, template=None, **data):
    config = load_sft_config(
        {"model.path": "any", "data": {"train_files": write_rows(folder / "rows.jsonl", rows)} | data}
    )
    tokenizer = Tokenizer(tiny(), chat_template=template)
    examples = Examples(config.data, tokenizer, "train")
    return [
        [tokenizer.decode(ids.tolist(), True) for ids in (each.ids, each.ids[each.mask])]
        for each in map(examples.__getitem__, range(len(examples)))
    ]


def test_each_assistant_turn_is_trained_with_its_terminator(tmp_path):
    assert examples_of(tmp_path, chats(2))[1] == [
        "<s><|user|>Q1</s>\n<|assistant|>aa</s>\n<|user|>?</s>\n<|assistant|>b</s>\n",
        "aa</s>b</s>",
    ]


def test_a_template_that_is_not_append_only(tmp_path):
    messages = [
        turn("user", "1"),
        turn("assistant", "old", reasoning_content="dropped"),
        turn("user", "2"),
        turn("assistant", None, reasoning_content="ask", tool_calls=[{"name": "f"}]),
        turn("tool", "reply"),
        turn("assistant", "done", reasoning_content="so"),
    ]
    ((text, trained),) = examples_of(tmp_path, [{"messages": messages}], REASONING)
    assert text == Tokenizer(tiny(), chat_template=REASONING).render(
        [m | {"content": m["content"] or ""} for m in messages], False
    )
    assert trained == "old</s><think>ask</think>[f]</s><think>so</think>done</s>"


def test_pairs_in_both_of_the_older_trainers_forms(tmp_path):
    expected = [["<s><|user|>Q</s>\n<|assistant|>A</s>", "A</s>"]]
    assert examples_of(tmp_path, [{"question": "Q", "answer": "A"}]) == expected
    nested = {"prompt_key": "info", "response_key": "info", "prompt_dict_keys": ["q"], "response_dict_keys": ["a"]}
    assert examples_of(tmp_path, [{"info": {"q": "Q", "a": "A"}, "messages": []}], **nested) == expected


@pytest.mark.parametrize(
    ("rows", "template", "data", "message"),
    [
        (chats(1), "{{ messages[0].content }}", {}, "line 1: the chat template is not supported: message 2"),
        ([{"messages": [turn("user", "Q")]}], None, {}, "line 1: the chat has no turn of the assistant"),
        ([{"question": "Q"}], None, {}, "line 1: answer must be a text"),
        (chats(2), None, {"max_length": 12}, "line 2: .* 19 tokens, and data.max_length=12"),
        (chats(2), None, {"max_length": 3, "truncation": "right"}, "has no rows"),
    ],
)
def test_bad_rows_are_named(tmp_path, rows, template, data, message):
    with pytest.raises(InputError, match=message):
        examples_of(tmp_path, rows, template, **data)


def plain_loss(model, examples):
    """Stock transformers, one row at a time."""
    total = 0
    for example in examples:
        ids = torch.from_numpy(example.ids).long()
        labels = ids.masked_fill(~torch.from_numpy(example.mask), -100)
        total += (
            model(ids[None], labels=labels[None], use_cache=False, **image_arguments(model, ids, example.images)).loss
            * example.mask.sum()
        )
    return total / sum(int(example.mask.sum()) for example in examples)


@pytest.mark.parametrize(
    ("ranks", "layout", "vision"),
    [
        (1, {"data.val_batch_size": 2, "data.micro_batch_size_per_gpu": 1}, False),
        (2, {"data.val_batch_size": 4, "ulysses_sequence_parallel_size": 2}, False),
        (2, {"data.max_token_len_per_gpu": 50}, True),
    ],
)
def test_a_step_and_the_validation_loss_equal_plain_transformers(pool, tmp_path, ranks, layout, vision):
    folder = tiny_vlm() if vision else tiny()
    rows = (
        [row | {"messages": [*row["prompt"], turn("assistant", "abc")]} for row in pictured_rows(tmp_path)[:7]]
        if vision
        else chats(7)
    )
    file = write_rows(tmp_path / "seven.jsonl", rows)
    changes = {"model.path": str(folder), "data.train_files": file, "data.val_files": file, "data.train_batch_size": 7}
    settings = sft_settings(tmp_path, changes | layout | {"trainer.total_epochs": 1, "optim.clip_grad": 0.5})
    found = fine_tune(pool(ranks), settings)[1]

    stored = Examples(load_sft_config(settings).data, Tokenizer(folder, images=vision), "train")
    examples, model = [stored[index] for index in range(7)], plain_model(folder)
    (loss := plain_loss(model, examples)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    torch.optim.AdamW(model.parameters(), 1e-3).step()
    assert (found["train/loss"], found["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert found["val/loss"] == pytest.approx(plain_loss(model, examples).item(), rel=1e-4)
    trained = dict(plain_model(tmp_path / "sft/global_step_1/actor/huggingface").named_parameters())
    for name, parameter in model.named_parameters():  # Adam turns a gradient that is only rounding into a full step
        clear = parameter.grad.abs() > 1e-6
        assert_equal(trained[name][clear], parameter[clear])


def test_a_resumed_run_is_the_uninterrupted_one_and_its_output_feeds_rl(pool, tmp_path):
    changes = {"optim.lr_scheduler": "cosine", "model.lora_rank": 2, "trainer.save_freq": 1}
    expected = fine_tune(pool(1), sft_settings(tmp_path, changes))
    for step in (3, 4):
        shutil.copytree(tmp_path / f"sft/global_step_{step}", tmp_path / f"{step}/sft/global_step_{step}")
        found = fine_tune(pool(1), sft_settings(tmp_path / str(step), changes))
        assert column(found, "train/loss") == column(expected, "train/loss")[step:]
        assert_equal(*(saved_tensors(run / "sft/global_step_8/actor") for run in (tmp_path, tmp_path / str(step))), 0)
    assert len(train(pool(1), toy_settings(tmp_path, {"A.model.path": str(tmp_path / "sft")}))) == 2


def test_a_base_model_stops_at_the_terminator_that_it_was_taught(pool, tmp_path):
    rows = [{"messages": [*row["prompt"], turn("assistant", "ok")]} for row in toy_rows(8)]
    changes = {
        "model.custom_chat_template": TEMPLATE.replace("</s>", "<|tool|>"),  # the model's files list no such stop token
        "data.train_files": write_rows(tmp_path / "ok.jsonl", rows),
        "data.train_batch_size": 8,
        "optim.lr": 5e-3,
        "trainer.total_epochs": 12,
    }
    fine_tune(pool(1), sft_settings(tmp_path, changes))
    changes = {
        "A.model.path": str(tmp_path / "sft"),
        "trainer.val_only": True,
        "trainer.validation_data_dir": str(tmp_path / "dumps"),
    }
    train(pool(1), toy_settings(tmp_path, changes))
    assert {row["raw_output"] for row in read_rows(tmp_path / "dumps/0.jsonl")} == {"ok<|tool|>"}

    exported = tmp_path / "sft/global_step_12/actor/huggingface"
    tokenizer = Tokenizer(exported)
    prompt = torch.tensor(tokenizer.encode([tokenizer.render(toy_rows(1)[0]["prompt"])], [True]))
    generated = transformers.AutoModelForCausalLM.from_pretrained(exported).generate(prompt, max_new_tokens=8)
    assert tokenizer.decode(generated[0, prompt.shape[1] :].tolist(), True) == "ok<|tool|>"


def test_the_keys_of_both_trainers(messages):
    old = {
        "model.partial_pretrain": "m",
        "model.strategy": "fsdp2",
        "optim.warmup_steps_ratio": 0.2,
        "use_remove_padding": True,
        "data.multiturn.enable": True,
        "trainer.seed": 3,
    }
    config = load_sft_config(old | {"model.fsdp_config.model_dtype": "bf16"})
    assert (
        config.actor.optim.lr_warmup_steps_ratio,
        config.actor.optim.lr_scheduler_type,
        config.data.layout,
        config.data.seed,
    ) == (0.2, "cosine", "chats", 3)
    assert "loses every update" in messages.text
    new = {
        "model.path": "m",
        "engine": "fsdp",
        "engine.ulysses_sequence_parallel_size": 2,
        "data.pad_mode": "no_padding",
        "checkpoint.save_contents": ["hf_model"],
    }
    assert load_sft_config(new).actor.ulysses_sequence_parallel_size == 2
    for key, value, message in [
        ("engine", "veomni", "always uses FSDP2"),
        ("algorithm.gamma", 1, "main_ppo"),
        ("optim.lr", "x", "optim.lr=x"),
    ]:
        with pytest.raises(InputError, match=message):
            load_sft_config(new | {key: value})


@pytest.mark.slow
def test_a_script_may_keep_torchrun_and_prints_no_misleading_warning(tmp_path):
    arguments = arguments_of(sft_settings(tmp_path, {"trainer.total_training_steps": 2, "engine.dtype": "bfloat16"}))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    with Command(tmp_path, [*launcher, "-m", "trainer.main_sft", *arguments]) as command:
        assert command.status() == 0, command.output
    assert ("1 node(s) x 2 CPU" in command.output, list(parse_steps(command.output))) == (True, [1, 2])
    assert not {"warning:", "initialized"} & set(command.output.split("Data:", 1)[1].lower().split())
