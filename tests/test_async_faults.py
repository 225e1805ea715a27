"""Separate pools: the transfer of weights, and kills."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.runs import REWARD, Command, parse_steps, read_rows, toy_rows, toy_settings, write_rows
from verl_like.parallel.rank import open_store
from verl_like.rollout.transfer import Channel, ChannelSpec, TransferFailed

CPU = torch.device("cpu")
# While the file `slow` exists, steps leave time for a restart.
SLOW_REWARD = f"""{REWARD}
import os, time
score = compute_score
def compute_score(**row):
    time.sleep(0.25 * os.path.exists("slow"))
    return score(**row)
"""


@pytest.fixture
def channels(monkeypatch):
    """A sender and two receivers."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, port = open_store("127.0.0.1", 1)
    spec = ChannelSpec("test", ("127.0.0.1", port), 3, 20)
    with ThreadPoolExecutor(3) as threads:
        yield threads, list(threads.map(lambda member: Channel(spec, member, CPU), range(3)))
    del store


def test_weights_arrive_whole_and_only_a_bucket_is_gathered_ahead(channels):
    threads, (sender, *receivers) = channels
    torch.manual_seed(0)
    weights = {f"layer.{index}": torch.randn(7, 9).bfloat16() for index in range(12)}
    weights |= {"large": torch.randn(50, 50).T, "scalar": torch.tensor(3.0), "counts": torch.arange(5)}
    gathered = []

    def gather():
        for name, tensor in weights.items():
            gathered.append(name)
            yield name, tensor

    sending = threads.submit(sender.send, gather(), 1000)
    other = threads.submit(lambda: dict(receivers[1].receive()))
    stream = receivers[0].receive()
    first = next(stream)
    assert len(gathered) <= 9  # four tensors fill a bucket, and the next one is waiting
    for received in (dict([first, *stream]), other.result()):
        assert list(received) == list(weights)
        for name, tensor in weights.items():
            assert received[name].dtype == tensor.dtype
            assert torch.equal(received[name], tensor)
    sending.result()


def test_a_lost_sender_is_noticed(channels):
    _, members = channels
    del members[0]
    with pytest.raises(TransferFailed):
        list(members[0].receive())


def trainer_and_engines(command):
    """The trainer's rank starts first."""
    ranks = []
    while len(ranks) != 3:
        assert command.process.poll() is None, command.output
        ranks = sorted(command.ranks(), key=lambda process: process.create_time())
    return ranks[0], ranks[1:]


@pytest.mark.slow
def test_ten_random_kills_lose_and_repeat_no_prompt(tmp_path):
    steps = 200
    changes = {
        "data.train_files": write_rows(tmp_path / "many.jsonl", toy_rows(2 * steps)),
        "data.train_batch_size": 2,
        "data.max_response_length": 60,
        "A.rollout": {"n": 2, "nnodes": 1, "n_gpus_per_node": 2},
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.total_training_steps": steps,
        "trainer.save_freq": 2,
        "trainer.max_actor_ckpt_to_keep": 2,
        "trainer.max_restarts": 10,
        "trainer.rollout_data_dir": str(tmp_path / "dumps"),
        "ray_kwargs.ray_init.runtime_env.env_vars": {"OMP_NUM_THREADS": "1"},
    }
    settings = toy_settings(tmp_path, changes, SLOW_REWARD)
    (tmp_path / "slow").touch()
    draw = random.Random(0)
    victims = ["engine"] * 4 + ["trainer"] * 3 + ["driver"] * 3
    draw.shuffle(victims)

    def wait_for_steps(command, count):
        seen = command.output.count("\nstep:")
        command.wait_until(lambda: command.output.count("\nstep:") >= seen + count)

    def kill_a_rank(command, victim):
        trainer, engines = trainer_and_engines(command)
        time.sleep(draw.uniform(0, 1))
        message = "has rejoined" if victim == "engine" else "Restart "
        seen = command.output.count(message)
        (draw.choice(engines) if victim == "engine" else trainer).kill()
        command.wait_until(lambda: command.output.count(message) > seen)

    while True:
        with Command.module(tmp_path, settings) as command:
            wait_for_steps(command, 3)
            while victims and victims[0] != "driver":
                kill_a_rank(command, victims.pop(0))
                wait_for_steps(command, 3)
            if not victims:
                (tmp_path / "slow").unlink()
                assert command.status() == 0, command.output
                assert max(parse_steps(command.output)) == steps
                break
            victims.pop(0)
            time.sleep(draw.uniform(0, 1))
            command.family()
            command.process.kill()
            assert command.status() == -signal.SIGKILL

    # A step that is done again replaces its dump, so the dumps are the history of the final weights.
    dumps = [row for step in range(1, steps + 1) for row in read_rows(tmp_path / f"dumps/{step}.jsonl")]
    assert Counter(row["gts"] for row in dumps) == dict.fromkeys(range(2 * steps), 2)
