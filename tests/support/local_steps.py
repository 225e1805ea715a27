"""The real PPO step on ready samples, with ranks that live in this process and make up their numbers."""

import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from verl_like.agents.episode import Episode
from verl_like.checkpoints.progress import Progress
from verl_like.config import load_config
from verl_like.config.keys import expand
from verl_like.dispatch import Output
from verl_like.rewards.outcome import Outcome
from verl_like.rollout.engine import Completion
from verl_like.sampling.samples import Sample
from verl_like.sharded.replay import Replay
from verl_like.tracking.timings import Timings
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.roles import Roles
from verl_like.workers.actor import ActorWorker
from verl_like.workers.critic import CriticWorker
from verl_like.workers.frozen import ReferenceWorker

GROUPS = 6
GROUP_SIZE = 3
SHARES = 3


def log_probs_of(token_ids):
    """The made-up actor's, before its first update."""
    return -np.asarray(token_ids, np.float32) / 32


def random_samples(seed, episodes=False, noise=0.3):
    """Of unequal lengths, with an unscored response, an empty one, and a group whose scores tie."""
    generator = np.random.default_rng(seed)
    samples = []
    for group in range(GROUPS):
        prompt = SimpleNamespace(ids=generator.integers(1, 99, 2 + group, np.int32), images=None)
        for member in range(GROUP_SIZE):
            index = len(samples)
            token_ids = generator.integers(1, 99, generator.integers(1, 20), np.int32)
            log_probs = log_probs_of(token_ids) + generator.normal(0, noise, len(token_ids)).astype(np.float32)
            completion = Completion(index, token_ids, log_probs, "stop")
            if index == 7:
                completion = Completion(index, token_ids[:0], None, "abort")
            elif episodes:
                mask = generator.random(len(token_ids)) > 0.3
                log_probs[~mask] = np.nan
                own_prompt = np.append(prompt.ids, [100 + member] * member).astype(np.int32)
                completion = Episode(index, token_ids, log_probs, "stop", own_prompt, mask, 1, None, {}, [])
            score = 0.5 if group == 4 else generator.random()
            outcome = Outcome(failure="error") if index == 2 else Outcome(score, {"style": generator.random()})
            samples.append(Sample(prompt, group, completion, None, outcome))
    return samples


class MadeUpModel:
    """Also stands in for the learner. It keeps every batch that an update gave it."""

    def __init__(self, offset):
        self.offset = offset
        self.updated_with = []

    def infer(self, batch, *names, may_stop=True):
        drift = 0.01 * (len(self.updated_with) // SHARES)
        log_probs = torch.from_numpy(log_probs_of(batch.response_ids.numpy())) - self.offset - drift
        columns = {"log_probs": log_probs, "entropy": -log_probs, "values": log_probs.sin()}
        columns["sum_pi_squared"] = log_probs.exp()
        return Output({name: torch.where(batch.mask, columns[name], 0) for name in names}, {}, {})

    def update(self, mini_batch, loss, lr, *names):
        tokens = self.infer(mini_batch, *names).tokens
        self.updated_with.append(mini_batch)
        return Output(tokens, {}, {"grad_norm": 1.0})


class LocalGroup:
    """Splits, pickles and gathers as a `WorkerGroup` does."""

    def __init__(self, worker_class, offset=0.0):
        self.model = MadeUpModel(offset)
        self._worker = worker_class.__new__(worker_class)
        rank = SimpleNamespace(make_room=lambda worker: None)
        columns = ["log_probs", "entropy", "sum_pi_squared"]
        vars(self._worker).update(rank=rank, model=self.model, learner=self.model, _loss=None, _columns=columns)
        self._worker._replay = Replay(SimpleNamespace(rank=SimpleNamespace(device="cpu")), "disabled")

    def __getattr__(self, name):
        return partial(self.call_split, getattr(type(self._worker), name))

    def call_split(self, method, batch, *arguments, **keywords):
        parts, gather = method.dispatch.split(batch, SHARES)
        outputs = [method(self._worker, pickle.loads(pickle.dumps(part)), *arguments, **keywords) for part in parts]
        return gather(pickle.loads(pickle.dumps(outputs)))


def local_step(samples, changes, steps_done=0):
    """The step's metrics, and the batches that the ranks' updates got. `A.` stands for `actor_rollout_ref.`."""
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": "none",
        "data.train_batch_size": GROUPS,
        "A.model.path": "none",
        "A.rollout.n": GROUP_SIZE,
        "A.actor.ppo_mini_batch_size": 2,
    }
    config = load_config({expand(key)[0]: value for key, value in (settings | changes).items()})
    actor = LocalGroup(ActorWorker)
    critic = LocalGroup(CriticWorker)
    roles = Roles(actor, LocalGroup(ReferenceWorker, 0.1), critic if config.uses_critic else None)
    job = SimpleNamespace(config=config, tokenizer=None, train=range(GROUPS), shapes={}, total_steps=9)
    plan = SimpleNamespace(hardware=SimpleNamespace(name="CPU"))
    sampler = SimpleNamespace(
        service=SimpleNamespace(publish=lambda version, timed: None),
        sample=lambda *arguments: samples[::GROUP_SIZE],  # ReMax's greedy responses
    )
    trainer = PpoTrainer(job, plan, roles, sampler, lambda: None)
    trainer.sample = lambda progress, timed: (samples, progress, {})
    _, metrics = trainer.step(Progress("test", steps_done), Timings())
    return metrics, critic.model.updated_with + actor.model.updated_with
