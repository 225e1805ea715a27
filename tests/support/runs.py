"""Whole runs on a toy task: in this process on a shared pool, or as a command."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.models import tiny
from verl_like.config import load_config
from verl_like.config.keys import expand
from verl_like.config.sft import load_sft_config
from verl_like.sharded import tensor_store
from verl_like.trainer import ppo_job
from verl_like.trainer.run import run
from verl_like.trainer.sft import SftJob

ROOT = Path(__file__).parents[2]
SEPARATE = {"trainer.v1.trainer_mode": "separate_async", "A.rollout.nnodes": 1, "A.rollout.n_gpus_per_node": 1}
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(character.islower() and character.isascii() for character in solution_str) / 8
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def toy_rows(count):
    chats = [[{"role": "user", "content": f"Say {'a' * (index % 5)}{index}"}] for index in range(count)]
    return [
        {"prompt": chat, "data_source": "toy", "reward_model": {"ground_truth": i}, "extra_info": {"index": i}}
        for i, chat in enumerate(chats)
    ]


def toy_settings(folder, changes=None, reward=REWARD):
    """The reward is the share of small letters. `A.` in a key stands for `actor_rollout_ref.`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reward.py").write_text(reward)
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": write_rows(folder / "train.jsonl", toy_rows(8)),
        "data.val_files": write_rows(folder / "val.jsonl", toy_rows(7)),
        "data.train_batch_size": 4,
        "data.max_prompt_length": 32,
        "data.max_response_length": 8,
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "reward.num_workers": 1,
        "A.model.path": str(tiny()),
        "A.actor.optim.lr": 1e-3,
        "A.actor.fsdp_config.dtype": "float32",
        "A.rollout.n": 4,
        "A.rollout.name": "native",
        "trainer.device": "cpu",
        "trainer.total_training_steps": 2,
        "trainer.val_before_train": False,
        "trainer.default_local_dir": str(folder / "run"),
    }
    return {expand(key)[0]: value for key, value in (settings | (changes or {})).items()}


def parse_steps(output):
    """The console's metrics, by step."""
    lines = re.findall(r"^step:(\d+) - (.*)$", output, re.MULTILINE)
    return {
        int(step): {k: float(v) for k, v in (entry.split(":") for entry in rest.split(" - "))} for step, rest in lines
    }


def train(pool, settings, load=load_config, job=ppo_job.PpoJob):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run(load(settings), job, pool) == 0
    return parse_steps(output.getvalue())


def fine_tune(pool, settings):
    return train(pool, settings, load_sft_config, SftJob)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def column(steps, name):
    return [metrics[name] for metrics in steps.values() if name in metrics]


def saved_tensors(folder):
    """Of a role's folder in a checkpoint."""
    names = list(tensor_store.read_index(folder / "state").state_dict_metadata)
    return dict(tensor_store.read_each(folder / "state", names))


def arguments_of(settings):
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


class Command:
    """A process whose output goes to a file. On leaving, it and all that it started are ended."""

    def __init__(self, folder, arguments, environment=None):
        self._log, self._seen = folder / f"output-{time.monotonic_ns()}.txt", set()
        with self._log.open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": folder, "start_new_session": True}
            # A shell starts its background jobs with Ctrl-C ignored, and children would inherit that.
            options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
            self.process = subprocess.Popen(arguments, env=os.environ | (environment or {}), **options)

    @classmethod
    def module(cls, folder, settings, name="main_ppo", environment=None):
        return cls(folder, [sys.executable, "-m", f"trainer.{name}", *arguments_of(settings)], environment)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        """The living processes among those that it has been seen to start."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                root = psutil.Process(self.process.pid)
                self._seen |= {root, *root.children(recursive=True)}
        return [process for process in self._seen if _lives(process)]

    def ranks(self):
        return [process for process in self.family() if _name(process).startswith("ray::Host")]

    def signal_all(self, number):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def status(self, seconds=300):
        """The exit status. Nothing that it started may stay behind."""
        self.family()
        status = self.process.wait(seconds)
        deadline = time.monotonic() + 30
        while left := self.family():
            assert time.monotonic() < deadline, list(map(_name, left))
            time.sleep(0.05)
        return status


def _name(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def resumed_from(checkpoint):
    return {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(checkpoint)}
