"""The inputs of a reinforcement-learning run, checked before any model loads."""

import math
import reprlib

from verl_like.config import Config
from verl_like.config.checks import declared_environment
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.data.prompts import Prompts
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Hardware, Plan
from verl_like.planning.planner import make_plan
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.scorers import SCORERS, scorer_for
from verl_like.rollout.engine import Sampling
from verl_like.trainer.inputs import check_length, count_steps, policy_and_tokenizer
from verl_like.trainer.ppo import PpoTrainer, Roles
from verl_like.trainer.sampling import Sampler
from verl_like.workers.actor import ActorWorker
from verl_like.workers.critic import CriticWorker
from verl_like.workers.reference import ReferenceWorker
from verl_like.workers.rollout import RolloutWorker


class PpoJob:
    def __init__(self, config: Config) -> None:
        self.config, data = config, config.data
        policy, self.tokenizer = policy_and_tokenizer(config)
        self.sources = {"actor": policy}
        if config.uses_critic:
            self.sources["critic"] = ModelSource.of(config.critic.model, "critic.model", values=True)
        self.shapes = {role: source.shape(self.tokenizer.vocabulary) for role, source in self.sources.items()}
        if config.uses_critic and self.shapes["critic"].logits < self.shapes["actor"].vocabulary:
            raise InputError("critic.model.path has fewer tokens than the actor; they must share a tokenizer.")

        self.train = None if config.trainer.val_only else Prompts(data, self.tokenizer, "train")
        self.val = Prompts(data, self.tokenizer, "val") if config.trainer.validates else None
        self.total_steps = count_steps(config, len(self.train), data.train_batch_size) if self.train else 0
        sets = [prompts for prompts in (self.train, self.val) if prompts]
        longest = max(prompts.longest for prompts in sets) + data.max_response_length
        self.longest = min(longest, config.rollout.max_model_len or longest)
        for source in self.sources.values():
            check_length(source, self.longest, "Lower data.max_response_length")
        if not config.reward.custom_reward_function.path:
            for prompts in sets:
                _check_scorers(prompts)
        self.rewards = RewardPool(config.reward, declared_environment(config))

    def describe(self) -> str:
        config, sampling = self.config, Sampling.of(self.config.rollout, self.config.rollout.ignore_eos)
        prompts, mini, n = config.data.train_batch_size, config.actor.ppo_mini_batch_size or 1, config.rollout.n
        return (
            f"Data: {len(self.train or ())} training rows, {len(self.val or ())} validation rows.\n"
            f"Steps: {self.total_steps}, each of {prompts} prompts x {n} = {prompts * n} responses, in "
            f"{math.ceil(prompts / mini) * (config.actor.ppo_epochs or 1)} update(s) of {mini} prompts "
            f"({mini * n} responses).\n"
            f"Sampling: temperature {sampling.temperature:g}, top-k {sampling.top_k or 'off'}, "
            f"top-p {sampling.top_p:g}, at most {config.data.max_response_length} tokens, stop ids "
            f"{'ignored' if sampling.ignore_eos else reprlib.repr(list(self.tokenizer.stop_ids))}."
        )

    def plan(self, hardware: Hardware) -> Plan:
        return make_plan(self.config, hardware, self.shapes, self.longest)

    def start(self, pool: ResourcePool, plan: Plan) -> PpoTrainer:
        config, policy, vocabulary = self.config, self.sources["actor"], self.shapes["actor"].vocabulary
        head = vocabulary, Sampling.of(config.rollout).temperature
        actor = WorkerGroup(pool, "actor", ActorWorker, policy, plan.models["actor"], config.actor, *head)
        reference = critic = None
        if config.uses_reference:
            reference = WorkerGroup(pool, "reference", ReferenceWorker, policy, plan.models["reference"], *head)
        if config.uses_critic:
            source = self.sources["critic"]
            critic = WorkerGroup(pool, "critic", CriticWorker, source, plan.models["critic"], config.critic)
        engine = plan.engine, config.rollout, vocabulary, self.tokenizer.stop_ids
        rollout = WorkerGroup(pool, "rollout", RolloutWorker, *engine)
        sampler = Sampler(config, self.tokenizer, rollout, self.rewards, pool.check_stop)
        return PpoTrainer(self, plan, Roles(actor, reference, critic), sampler, pool.check_stop)

    def close(self) -> None:
        self.rewards.close()


def _check_scorers(prompts: Prompts) -> None:
    for (source, has_answer), record in prompts.examples.items():
        if scorer_for(source) is None:
            raise record.error(
                f"there is no built-in scorer for the data source {source!r}. Set reward.custom_reward_function.path, "
                f"or use one of {', '.join(SCORERS)}."
            )
        if not has_answer:
            raise record.error("there is no ground truth (reward_model.ground_truth, or the column data.answer_key).")
