"""Users' agents and environments in their processes, over an engine that says what a script tells it."""

import contextlib
import itertools
import time

import psutil
import pytest

from support import programs
from support.episodes import TOKENIZER, completion_saying, text_of
from support.runs import write_rows
from verl_like.agents.episode import Task
from verl_like.agents.registry import Agents
from verl_like.agents.runner import EpisodeRunner
from verl_like.config.load import load_part
from verl_like.data.prompts import Prompts
from verl_like.errors import InputError
from verl_like.rollout.messages import VersionSpan

FILE = programs.__file__


def agents_of(**settings):
    rollout = {"agent": {"processes": 1} | settings, "multi_turn": {"max_assistant_turns": 4}}
    return Agents(load_part({"actor_rollout_ref.rollout": rollout}), TOKENIZER)


class Bench:
    def __init__(self, folder, **settings):
        self._folder = folder
        self._ids = itertools.count()
        self._agents = agents_of(**settings)
        self.runner = EpisodeRunner(self._agents, 2000)

    def close(self):
        self.runner.close()

    def start(self, *extra_infos):
        rows = [{"prompt": f"Say {index}", "extra_info": info} for index, info in enumerate(extra_infos)]
        data = load_part({"data.train_files": write_rows(self._folder / "rows.jsonl", rows)}).data
        prompts = Prompts(data, TOKENIZER, "train", self._agents.tools_for)
        tasks = []
        for index in range(len(rows)):
            prompt = prompts[index]
            fields = {"agent": self._agents.name_for(prompt.record), "row": self._agents.row_of(prompt)}
            tasks.append(Task(next(self._ids), prompt.ids, 100, log_probs=True, **fields))
        self.runner.start(tasks)
        return [task.id for task in tasks]

    def play(self, *extra_infos, script="", delay=0.0):
        """What was drawn for each row. The model's turn N has version N, and says `script[N]`, or else 1."""
        self.start(*extra_infos)
        ended = []
        turn = 0
        while self.runner.busy:
            requests, drawn = self.runner.news(0.05)
            ended += drawn
            for request in requests:
                time.sleep(delay)
                self.runner.answer([completion_saying(request, script[turn : turn + 1] or "1")], version=turn)
                turn += 1
        return sorted(ended, key=lambda drawn: drawn.completion.id)

    def episodes(self, *actions, **options):
        return [drawn.completion for drawn in self.play(*({"do": action} for action in actions), **options)]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    settings = {"function": f"{FILE}:as_the_row_says", "out_of_budget_score": -1}
    with contextlib.closing(Bench(tmp_path_factory.mktemp("rows"), **settings)) as made:
        yield made


@pytest.fixture
def new_bench(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(Bench(tmp_path, **settings)))


def test_what_an_agent_returns_is_its_reward_and_a_fault_leaves_it_without_one(bench):
    good, own_client, unscored, raised, exited, text = bench.episodes("", "own client", "none", "raise", "exit", "text")
    assert [(each.reward, each.broken_by) for each in (good, own_client, unscored)] == [(1, None)] * 2 + [(None, None)]
    assert unscored.messages == [{"role": "assistant", "content": "1"}]
    assert 'raise ValueError("no such page")' in raised.broken_by.detail
    assert "SystemExit: 3" in exited.broken_by.detail
    assert "it returned 'good', which has no finite score" in text.broken_by.detail


def test_an_agent_that_runs_out_of_turns_is_scored(bench):
    (episode,) = bench.episodes("talk")
    assert (episode.reward, episode.broken_by, episode.finish_reason) == (-1, None, "length")
    assert len(episode.earlier) == 3


def test_a_cancelled_episode_is_told_so_and_others_go_on(bench):
    ids = bench.start({"do": ""})
    while not bench.runner.news(0.05)[0]:
        assert bench.runner.in_a_call
    assert len(bench.runner.cancel(ids)) == 1
    assert [episode.reward for episode in bench.episodes("", "")] == [1, 1]
    assert not bench.runner.in_a_call


@pytest.mark.slow
def test_a_crash_costs_only_its_own_episode_and_the_others_are_recorded_once(bench):
    *others, crashed = bench.episodes("", "", "crash")
    assert "its process died (code 7)" in crashed.broken_by.detail
    assert [(each.reward, each.earlier, text_of(each)) for each in others] == [(1, (), "1</s>")] * 2


@pytest.mark.slow
def test_the_time_limit_ends_an_agent_and_leaves_out_its_wait_for_the_model(new_bench):
    bench = new_bench(function=f"{FILE}:as_the_row_says", timeout=3)
    (patient,) = bench.episodes("", delay=6)
    assert patient.reward == 1
    good, *late = bench.episodes("", "sleep", "spin")
    assert good.reward == 1
    assert [episode.broken_by.result for episode in late] == ["timeout"] * 2
    assert "agent.timeout=3 s" in late[0].broken_by.detail


@pytest.mark.slow
def test_a_plain_function_may_block_and_is_killed_if_it_never_returns(new_bench, tmp_path):
    bench = new_bench(function=f"{FILE}:blocking", timeout=3)
    stuck, good = bench.play({"do": "sleep", "pid_file": str(tmp_path / "pid")}, {"do": ""})
    assert (stuck.completion.broken_by.result, good.completion.reward) == ("timeout", 2)
    while psutil.pid_exists(int((tmp_path / "pid").read_text())):
        time.sleep(0.05)
    assert bench.episodes("")[0].reward == 2


def test_an_environment_rewards_each_turn_and_may_replace_the_history(new_bench, tmp_path):
    bench = new_bench(environment=f"{FILE}:Counting")
    (drawn,) = bench.play({"closed_file": str(tmp_path / "closed")}, script="290")
    episode = drawn.completion
    (first,) = episode.earlier
    assert TOKENIZER.decode(first.prompt_ids) == "Say 0\n\nCount!\n"
    assert text_of(first) == "2</s>\n<|user|>Saw 2</s>\n<|assistant|>9</s>"
    assert first.turn_rewards[first.mask].tolist() == [0, 2, 0, 9]
    assert (TOKENIZER.decode(episode.prompt_ids), text_of(episode)) == ("Anew\n", "0</s>")
    assert episode.reward == {"score": 11, "last": 0}
    assert drawn.versions == (VersionSpan(0, 2), VersionSpan(1, 2), VersionSpan(2, 2))
    assert (tmp_path / "closed").exists()

    (endless,) = bench.episodes("")
    assert (endless.reward["score"], endless.finish_reason) == (4, "length")
    (broken,) = bench.episodes("", script="x")
    assert "could not convert string to float" in broken.broken_by.detail


def test_a_loop_may_return_sequences_that_it_drew_in_any_order(new_bench, tmp_path):
    (tmp_path / "loops.yaml").write_text("- name: own\n  _target_: support.agents.Interleaved\n")
    bench = new_bench(agent_loop_config_path=str(tmp_path / "loops.yaml"), default_agent_loop="own")
    (drawn,) = bench.play({"scores": [None, 0.5]}, script="abc")
    episode = drawn.completion
    assert [text_of(sequence) for sequence in (*episode.earlier, episode)] == ["a</s>c</s>", "b</s>"]
    assert drawn.versions == (VersionSpan(0, 2), VersionSpan(2, 2), VersionSpan(1, 2))
    assert episode.reward == 0.5
    with pytest.raises(InputError, match="An episode has one score"):
        bench.play({"scores": [1.0, 0.5]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": f"{FILE}:user"}, "agent.function must be a function of a client and a row"),
        pytest.param({"function": f"{FILE}:blockng"}, "agent.function: .* It has blocking", marks=pytest.mark.slow),
        pytest.param({"environment": f"{FILE}:Path"}, "Path has no method `reset`", marks=pytest.mark.slow),
    ],
)
def test_wrong_code_is_refused_at_the_start(settings, message):
    with pytest.raises(InputError, match=message):
        agents_of(**settings).check()
