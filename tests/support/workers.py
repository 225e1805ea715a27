"""Workers that let the tests reach inside a rank."""

from functools import partial

import torch

from support.models import EOS, STOP, VOCABULARY
from verl_like.config.roles import RolloutConfig
from verl_like.controller import WorkerGroup
from verl_like.controller.engines import EngineGroup
from verl_like.dispatch import worker_method
from verl_like.models.source import ModelSource
from verl_like.models.weights import load_weights, whole_weights
from verl_like.parallel.offload import local
from verl_like.planning.plan import EnginePlan, ModelPlan
from verl_like.rollout.messages import Instruction
from verl_like.sampling.balancer import Balancer
from verl_like.workers.base import Worker
from verl_like.workers.probe import GradientProbe
from verl_like.workers.rollout import RolloutWorker

from support.batches import FULL_LOSS  # isort: skip


class AnyGroup(WorkerGroup):
    """Offers every `worker_method` of its worker class by name."""

    def __init__(self, pool, role, worker_class, *arguments):
        self._class = worker_class
        super().__init__(pool, role, worker_class, *arguments)

    def __getattr__(self, name):
        method = getattr(self._class, name)
        return partial(self.call_split if method.dispatch.split else self.call_all, method)


class Inside(Worker):
    @worker_method()
    def run(self, function):
        return function(self.rank)


class OpenActor(GradientProbe):
    @worker_method()
    def weights(self):
        self.model.restore()
        return {
            name: tensor.cpu().clone() for name, tensor in whole_weights(self.model.model, torch.float32, self.rank)
        }

    @worker_method()
    def own_state(self):
        """This rank's shards of the weights and of the optimizer's state."""
        state = self.model.parameters | self.learner.optimizer.moments | {"updates": self.learner.optimizer.updates}
        return {name: local(tensor).clone() for name, tensor in state.items()}

    @worker_method()
    def become(self, folder):
        self.model.restore()
        load_weights(self.model.model, ModelSource(str(folder)))
        self.model.version += 1


class Rollout(EngineGroup):
    """The engines without the service around them."""

    def sync(self):
        self.call_all(RolloutWorker.sync)

    def generate(self, requests):
        self.sync()
        self.serve(0)
        for engine, own in Balancer().deal(requests, self.engines).items():
            self.instruct(engine, Instruction(add=own))
        left = len(requests)
        while left:
            for _, report in self.reports(1, has_work=True):
                left -= len(report.drawn)
                yield [drawn.completion for drawn in report.drawn]
        self.pause()


def start_actor(pool, folder, config=FULL_LOSS, temperature=1.0, lora=None, **plan):
    source = ModelSource(str(folder), lora=lora)
    plan = ModelPlan(**{"shard_size": pool.size} | plan)
    return AnyGroup(pool, "actor", OpenActor, source, plan, config, VOCABULARY, temperature)


def start_rollout(pool, config=None, **plan):
    plan = EnginePlan(**{"max_length": 512, "cache_bytes": 2**25, "prefill_tokens": 512} | plan)
    return Rollout(pool, RolloutWorker, plan, config or RolloutConfig(), VOCABULARY, (EOS, STOP))


def inside(pool, function):
    return AnyGroup(pool, "inside", Inside).run(function)
