"""A scripted engine to run episodes against."""

import numpy as np

from support.agents import tool_file
from support.models import EOS, tiny
from support.runs import toy_rows, write_rows
from verl_like.agents.episode import Task
from verl_like.agents.registry import Agents
from verl_like.agents.runner import EpisodeRunner
from verl_like.config.load import load_part
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.rollout.engine import Completion, Sampling

TOKENIZER = Tokenizer(tiny())
PROBE = ("support.agents.Probe", "probe")


def encoded(text):
    return TOKENIZER.encode([text], [True])[0]


def text_of(episode, sampled=None):
    ids = episode.token_ids if sampled is None else episode.token_ids[episode.mask == sampled]
    return TOKENIZER.decode(ids.tolist(), special_tokens=True)


class Stage:
    def __init__(self, folder, rows=None, tool=PROBE, own=None, data=None, tokenizer=TOKENIZER, **settings):
        tools = {"tool_config_path": tool_file(folder, *tool, **own or {})} if tool else {}
        files = {"train_files": write_rows(folder / "rows.jsonl", rows or toy_rows(8)), "max_prompt_length": 600}
        config = load_part({"actor_rollout_ref.rollout.multi_turn": tools | settings, "data": files | (data or {})})
        self.agents = Agents(config, tokenizer)
        self.agents.check()
        self.prompts = Prompts(config.data, tokenizer, "train", self.agents.tools_for)
        self.runner, self.requests = EpisodeRunner(self.agents, 2000), []

    def episodes(self, *scripts, budget=1000, sampling=None):
        """Each script is what the model says in its turns, as text or ids. Episodes come as they end."""
        sampling = sampling or Sampling()
        turns, prompts = [iter(script) for script in scripts], [self.prompts[index] for index in range(len(scripts))]
        self.runner.start(
            [
                Task(i, p.ids, budget, sampling, log_probs=True, agent="tool_agent", row=self.agents.row_of(p))
                for i, p in enumerate(prompts)
            ]
        )
        while self.runner.busy:
            requests, ended = self.runner.news(0.05)
            self.requests += requests
            for request in requests:
                owner = next(
                    i for i, p in enumerate(prompts) if np.array_equal(p.ids, request.prompt_ids[: len(p.ids)])
                )
                self.runner.answer([completion_saying(request, next(turns[owner]))], version=0)
            for drawn in ended:
                yield drawn.completion


def completion_saying(request, said):
    """Without the stop token if one of the request's stop strings ends the text."""
    ids = encoded(said) if isinstance(said, str) else said
    if not (isinstance(said, str) and said.endswith(request.sampling.stop)):
        ids = [*ids, EOS]
    reason = "stop" if len(ids) <= request.max_tokens else "length"
    ids = np.array(ids[: request.max_tokens], np.int32)
    return Completion(request.id, ids, -np.ones(len(ids)), reason)
