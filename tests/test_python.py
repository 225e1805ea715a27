"""The Python interface: `verl_like.train`, `sft`, `evaluate` and `export`."""

import asyncio
import base64
import functools
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import psutil
import pytest
import torch
from test_cluster import two_nodes  # noqa: F401

import verl_like
from support.batches import assert_equal
from support.models import tiny, tiny_caller
from support.python_calls import shared_workers  # noqa: F401
from support.runs import ROOT, Command, saved_tensors, toy_rows, toy_settings, train
from verl_like.api.arguments import Arguments
from verl_like.api.given_data import write_rows
from verl_like.config import load_config
from verl_like.config.verl_keys import PPO
from verl_like.data.files import read_records
from verl_like.models.plain import plain_model

A = "actor_rollout_ref"
TOY = {
    "adv_estimator": "grpo",
    "train_batch_size": 4,
    "max_prompt_length": 32,
    "max_response_length": 8,
    "num_workers": 1,
    "lr": 1e-3,
    "n": 4,
    "total_training_steps": 2,
    "device": "cpu",
    A: {"rollout": {"name": "native"}, "actor": {"fsdp_config": {"dtype": "float32"}}},
}
on_shared_workers = pytest.mark.usefixtures("shared_workers")


def small_letters():
    return lambda solution_str: sum(letter.islower() and letter.isascii() for letter in solution_str) / 8


def toy_run(**changes):
    return verl_like.train(**{"model": tiny(), "train_data": toy_rows(8), "reward": small_letters()} | TOY | changes)


def test_importing_loads_no_large_library():
    program = """
import sys, verl_like
at_first = {"pydantic", "numpy"} & set(sys.modules)
verl_like.train, verl_like.InputError
print(sorted(at_first), sorted({"torch", "ray", "transformers", "hydra"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[] []\n"


@on_shared_workers
def test_a_call_gives_the_weights_of_the_command_also_inside_an_event_loop_of_another_thread(pool, tmp_path):
    printed = train(pool(1), toy_settings(tmp_path / "command", {"trainer.save_freq": 2}))
    secret = "a-closures-secret"

    def reward(solution_str):
        return small_letters()(solution_str) + 0 * len(secret)

    async def cell():
        torch.set_num_threads(2)  # a run lowers it
        try:
            result = toy_run(train_data=datasets.Dataset.from_list(toy_rows(8)), val_data=toy_rows(3), reward=reward)
            assert torch.get_num_threads() == 2
        finally:
            torch.set_num_threads(1)
        return result

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(asyncio.run, cell()).result()
    assert (result.step, result.stopped, list(result.metrics)) == (2, False, [0, 1, 2])
    assert list(result.curve("val-core/toy/acc/mean@1")) == [0, 2]
    assert result.curve("critic/score/mean") == pytest.approx({n: printed[n]["critic/score/mean"] for n in (1, 2)})
    expected = saved_tensors(tmp_path / "command/run/global_step_2/actor")
    assert_equal(saved_tensors(result.checkpoint / "actor"), expected, 0)
    for name, weight in plain_model(result.model_path).named_parameters():
        assert torch.equal(weight, expected[f"model.{name}"])
    assert not any(secret.encode() in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())

    exported = verl_like.export(result.folder, "exported", dtype="bfloat16")
    assert json.loads((exported / "config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(verl_like.InputError, match=r"python://reward was a function .* Give it again"):
        verl_like.evaluate(result.checkpoint)
    evaluation = verl_like.evaluate(result.checkpoint, reward=lambda ground_truth: ground_truth == 1, samples=2)
    assert {k: estimate.value for k, estimate in evaluation.pass_at["toy"].items()} == {1: 1 / 3, 2: 1 / 3}
    assert (len(evaluation.responses), evaluation.metrics["val-core/toy/acc/mean@2"]) == (6, pytest.approx(1 / 3))


@on_shared_workers
def test_a_callback_stops_the_run_and_the_same_folder_resumes_it(messages):
    settings = {"output_dir": "run", "total_training_steps": 4}
    stopped = toy_run(**settings, callback=lambda step, metrics: np.float64(step) == 2 or [step])
    assert (stopped.step, stopped.stopped, stopped.checkpoint.name) == (2, True, "global_step_2")
    with pytest.raises(ZeroDivisionError):
        toy_run(**settings, callback=lambda step, metrics: 1 / 0)
    assert Path("run/global_step_3").exists()
    assert "Changed since" not in messages.text
    assert "SIGTERM" not in messages.text


@on_shared_workers
def test_sigterm_saves_and_raises():
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(verl_like.Preempted, match="global_step_1"):
        toy_run(callback=lambda step, metrics: signal.raise_signal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == handler


@on_shared_workers
def test_closures_as_tools_rewards_and_an_estimator(tmp_path):
    def calc_gsm8k_reward(answer: str, log: Path) -> str:
        """Check an answer.

        Args:
            answer: The number.
        """
        log.write_text(f"{answer} in {os.getpid()}")
        return "right"

    def all_sevens(batch, config):
        return batch.spread(torch.full((len(batch),), 7.0))

    result = toy_run(
        model=tiny_caller(),
        train_data=pd.DataFrame(toy_rows(4)),
        reward=[lambda: 1.0, lambda completions: [2.0] * len(completions)],
        reward_weights=[1, 0.25],
        tools=[functools.partial(calc_gsm8k_reward, log=tmp_path / "call.txt")],
        adv_estimator=all_sevens,
        max_prompt_length=900,
        max_response_length=90,
        total_training_steps=1,
        save_freq=-1,
    )
    metrics = result.metrics[1]
    assert (metrics["critic/score/mean"], metrics["critic/advantages/mean"]) == (1.5, 7)
    assert metrics["tools/calc_gsm8k_reward/calls"] > 0
    assert not (tmp_path / "call.txt").read_text().endswith(f" in {os.getpid()}")
    assert (result.model_path, result.checkpoint) == (None, None)


@on_shared_workers
def test_fine_tuning_twice_trains_twice():
    pairs = pd.DataFrame({"question": ["a", "b"], "answer": ["yes", "no"]})
    first, second = (
        verl_like.sft(tiny(), pairs, val_data=pairs, train_batch_size=2, total_epochs=3, lr=lr, device="cpu")
        for lr in np.array([1e-4, 1e-2])
    )
    assert first.folder != second.folder
    assert first.curve("train/loss")[1] == second.curve("train/loss")[1]
    assert second.curve("val/loss")[3] < first.curve("val/loss")[3]
    assert (second.model_path / "model.safetensors").exists()


@on_shared_workers
def test_the_examples_of_the_reference_run():
    page = (ROOT / "docs/python.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny()))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.replace("range(40)", "range(12)"), re.DOTALL):
        exec(block, names)
    assert (names["result"].step, len(names["evaluation"].responses)) == (1, 32)
    assert Path("exported/model.safetensors").exists()


def test_settings_by_their_last_part_nested_or_whole(tmp_path):
    arguments = Arguments(PPO)
    arguments.add_model(tmp_path)
    arguments.add_reward("scores.py:exact", None)
    arguments.add_settings(
        {"lr": np.float32(0.5), "n": np.int64(3), "seed": 7, "temperature": 0.7, "reward_kwargs": {"where": tmp_path}}
        | {"trainer": {"test_freq": 5}, "critic.optim.lr": 0.25, "+data.tag": "mine"}
    )
    config = load_config(arguments.settings)
    function = config.reward.custom_reward_function
    assert (config.actor.optim.lr, config.critic.optim.lr, config.rollout.n) == (0.5, 0.25, 3)
    assert (config.data.seed, config.rollout.seed, config.rollout.temperature) == (7, 7, 0.7)
    assert (config.trainer.test_freq, config.data.tag) == (5, "mine")
    assert (function.path, function.name, function.reward_kwargs) == ("scores.py", ("exact",), {"where": str(tmp_path)})


def holding_a_lock():
    lock = threading.Lock()
    return lambda solution_str: lock.locked()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temprature": 1}, f"The nearest one is {A}.rollout.temperature"),
        ({"n": 0}, f"{A}.rollout.n=0"),
        ({"model": torch.nn.Linear(1, 1)}, "save_pretrained"),
        ({"train_data": None}, "data.train_files is empty"),
        ({"train_data": []}, "train_data has no rows"),
        ({"train_data": 3}, "not int"),
        ({"train_data": {"train": [], "test": []}}, r"choose one of its parts: \['train', 'test'\]"),
        ({"train_data": [{"prompt": "a"}, ("b",)]}, "train_data, row 2: a row must be a dict"),
        ({"train_data": [{"prompt": "a", "judge": object()}]}, "train_data, row 1: .*object cannot be stored"),
        ({"train_data": [{"prompt": "a"}, {"promt": "b"}]}, r"train_data-\w+.jsonl, line 2: the column 'prompt'"),
        ({"reward": 1}, "reward must be a function"),
        ({"reward": holding_a_lock()}, "the variable `lock` cannot be copied"),
        ({"reward_kwargs": {"judge": print}}, "as a closure"),
        ({"data": {"train_files": "a.jsonl"}}, "given twice"),
        ({"callback": 1}, "callback must be a function"),
    ],
)
def test_a_bad_argument_raises_and_leaves_nothing(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(verl_like.InputError, match=message):
        toy_run(**changes, dry_run=True)
    assert list(tmp_path.iterdir()) == []


def test_each_kind_of_table_gives_the_same_rows(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"é{n}\u2028"}], "answer": answer} for n, answer in enumerate("ab")]
    rows.append({"prompt": [{"role": "user", "content": "c"}], "answer": None})
    dataset = datasets.Dataset.from_list(rows)
    reverse = datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0])
    transformed = dataset.remove_columns("answer").add_column("other", ["a", "b", None])
    transformed.set_transform(lambda batch: {"prompt": batch["prompt"], "answer": batch["other"]})
    tables = (rows, iter(rows), dataset, reverse, dataset.with_format("torch"), transformed, dataset.to_pandas())
    for table in (*tables, dataset.data.table, dataset.to_iterable_dataset()):
        path = write_rows(table, "rows", tmp_path)
        assert [record.columns for record in read_records(str(path), "key", "prompt")] == rows


def test_images_in_memory_are_stored_without_loss(tmp_path):
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(255, size=(4, 4, 3), dtype=np.uint8))
    (stored,) = json.loads(write_rows([{"images": [image]}], "rows", tmp_path).read_text())["images"]
    assert PIL.Image.open(io.BytesIO(base64.b64decode(stored.partition(",")[2]))).tobytes() == image.tobytes()


def test_a_tool_of_a_module_that_only_the_driver_has_reaches_another_node(tmp_path, monkeypatch):
    (tmp_path / "local_units.py").write_text("FACTOR = 3\n")
    (tmp_path / "local_tools.py").write_text(
        "from __future__ import annotations\nfrom typing import Literal\nimport local_units\n\n"
        "def scale(number: int, unit: Literal['m']) -> int:\n"
        "    '''Scale.\n\n    Args:\n        number: It.\n        unit: Its unit.\n    '''\n"
        "    return number * local_units.FACTOR\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import local_tools

    arguments = Arguments(PPO)
    arguments.add_tools(local_tools.scale)
    config = arguments.complete(load_config(arguments.settings | {f"{A}.model.path": "model"}), tmp_path)
    program = "import pickle, sys; tool = pickle.load(sys.stdin.buffer)['scale']; print(tool(number=2, unit='m'))"
    pickled = config.rollout.multi_turn.function_tool_path.pickled
    assert subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True).stdout == b"6\n"
    assert not hasattr(local_tools.scale, "as_tool")


def ranks_of_this_process():
    return {child.pid for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Host")}


@pytest.mark.slow
def test_workers_are_kept_and_are_replaced_when_they_must_be(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = ranks_of_this_process()

    def ranks_of_a_run(**changes):
        seen = set()
        result = toy_run(callback=lambda step, metrics: seen.update(ranks_of_this_process() - others), **changes)
        return seen, result.curve("actor/grad_norm")

    try:
        first, norms = ranks_of_a_run()
        assert ranks_of_a_run() == (first, norms)
        psutil.Process(*first).kill()
        after_a_death, _ = ranks_of_a_run()
        with pytest.raises(verl_like.RunError, match="ZeroDivisionError"):
            toy_run(reward=lambda: 1 / 0)
        two, _ = ranks_of_a_run(n_gpus_per_node=2, keep_workers=False)
        assert (len(after_a_death - first), len(two - after_a_death)) == (1, 2)
        assert psutil.wait_procs([psutil.Process(pid) for pid in two if psutil.pid_exists(pid)], 30)[1] == []
    finally:
        verl_like.shutdown()


FROM_THREADS = """
import json, threading, psutil, verl_like

def call():
    rows = [{{"prompt": f"Say {{n}}"}} for n in range(4)]
    verl_like.train({model!r}, rows, lambda solution_str: len(solution_str), **{settings!r})
    print("ranks", [p.pid for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::Host")])

for _ in range(2):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
"""


@pytest.mark.slow
def test_an_embedded_cluster_outlives_the_thread_that_started_it_and_ends_with_the_process(tmp_path):
    with Command(tmp_path, [sys.executable, "-uc", FROM_THREADS.format(model=str(tiny()), settings=TOY)]) as command:
        command.wait_for("ranks")
        assert command.status() == 0, command.output
    first, second = re.findall(r"^ranks (\[\d+\])$", command.output, re.MULTILINE)
    assert first == second


@pytest.mark.slow
def test_the_notebook_example_runs_from_an_installed_wheel(tmp_path):
    example = (ROOT / "examples/notebook.py").read_text()
    assert len(example.splitlines()) <= 15
    source = tmp_path / "source"
    for name in ("verl_like", "trainer"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('../wheels')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = (tmp_path / "wheels").iterdir()
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(source)

    script = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())) + "print(verl_like.__file__)\n"
    with Command(tmp_path, [sys.executable, "-c", script], {"PYTHONPATH": str(tmp_path / "site")}) as command:
        assert command.status() == 0, command.output
    assert str(tmp_path / "site/verl_like/__init__.py") in command.output
    models = re.findall(r"^limit \d+: .* (\S+)$", command.output, re.MULTILINE)
    assert len(set(models)) == 2
    assert all(Path(model, "model.safetensors").exists() for model in models)


ON_TWO_NODES = """
import pathlib, ray, verl_like

def tools_in(folder):
    def calc_gsm8k_reward(answer: str) -> str:
        '''Check an answer.

        Args:
            answer: The number.
        '''
        (folder / ("node-" + ray.get_runtime_context().get_node_id())).touch()
        return "right"
    return [calc_gsm8k_reward]

rows = [dict(prompt=[dict(role="user", content=str(n))]) for n in range(4)]
verl_like.train({model!r}, rows, lambda: 1, tools=tools_in(pathlib.Path.cwd()), **{settings!r})
"""


@pytest.mark.slow
def test_a_closure_runs_as_a_tool_on_two_nodes(two_nodes, tmp_path):  # noqa: F811
    settings = TOY | {"max_prompt_length": 900, "max_response_length": 90, "nnodes": 2}
    program = ON_TWO_NODES.format(model=str(tiny_caller()), settings=settings)
    environment = two_nodes.client() | {"RAY_ADDRESS": two_nodes.address}
    with Command(tmp_path, [sys.executable, "-c", program], environment) as command:
        assert command.status() == 0, command.output
    assert len(list(tmp_path.glob("node-*"))) == 2
