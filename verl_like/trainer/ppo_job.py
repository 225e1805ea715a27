"""The inputs of a reinforcement-learning run, checked before any model loads."""

import math
from dataclasses import replace
from functools import partial

from verl_like.agents.registry import Agents
from verl_like.algorithms.advantages import estimator_of
from verl_like.algorithms.policy_losses import policy_loss_of
from verl_like.config import Config
from verl_like.config.checks import declared_environment
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.data.order import Position
from verl_like.data.prompts import Prompts, no_agents
from verl_like.errors import InputError
from verl_like.models.admission import admitted_shape
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Hardware, Plan
from verl_like.planning.planner import make_plan
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.scorers import SCORERS, math_verify, scorer_for
from verl_like.rollout.native.admission import admit_to_native_engine
from verl_like.rollout.sampling import Sampling, check_stop_ids
from verl_like.sampling.reward_check import check_reward
from verl_like.sampling.reward_model import RewardModel
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.scoring import Scoring
from verl_like.trainer.inputs import check_length, count_steps, policy_and_tokenizer
from verl_like.trainer.job import start_actor
from verl_like.trainer.ppo import PpoTrainer, Roles
from verl_like.workers.critic import CriticWorker
from verl_like.workers.frozen import ReferenceWorker, RewardModelWorker
from verl_like.workers.rollout import RolloutWorker


class PpoJob:
    def __init__(self, config: Config, trainer_class: type[PpoTrainer] = PpoTrainer) -> None:
        self.config, self._trainer_class, data = config, trainer_class, config.data
        estimator_of(config.algorithm), policy_loss_of(config.actor)  # users' files must load
        policy, self.tokenizer = policy_and_tokenizer(config)
        self.sources = {"actor": policy}
        if config.uses_critic:
            self.sources["critic"] = ModelSource.of(config.critic.model, "critic.model", True, policy.freeze_vision)
        vocabulary = self.tokenizer.vocabulary
        check_stop_ids(config.rollout, vocabulary)
        self.shapes = {role: admitted_shape(config, source, vocabulary) for role, source in self.sources.items()}
        if config.uses_critic and self.shapes["critic"].logits < self.shapes["actor"].vocabulary:
            raise InputError("critic.model.path has fewer tokens than the actor; they must share a tokenizer.")
        self._reward_model = RewardModel(config, self.tokenizer) if config.reward.reward_model.enable else None
        if self._reward_model:
            self.shapes["reward model"] = self._reward_model.shape
        self._agents = Agents(config, self.tokenizer) if config.rollout.runs_agents else None
        if self._agents:
            self._agents.check()

        prompts_of = partial(
            Prompts, data, self.tokenizer, tools_for=self._agents.tools_for if self._agents else no_agents
        )
        self.train = None if config.trainer.val_only else prompts_of("train")
        self.val = prompts_of("val") if config.trainer.validates else None
        self._sets = [prompts for prompts in (self.train, self.val) if prompts]
        self.total_steps, self.last_position = self._length_of_training()
        own_loops = config.rollout.agent.agent_loop_config_path  # they may build longer prompts than the rows'
        longest = data.max_prompt_length if own_loops else max(prompts.longest for prompts in self._sets)
        self.longest = min(longest + data.max_response_length, config.rollout.max_model_len or 2**31)
        for source in self.sources.values():
            check_length(source, self.longest, "Lower data.max_response_length")
        self._check_combinations()
        self.rewards = RewardPool(config.reward, declared_environment(config)) if self._has_function() else None
        if self.rewards:
            try:
                scored = [self.val] if self._reward_model and self.val else self._sets
                check_reward(config, self.tokenizer, self.rewards, scored)
            except BaseException:
                self.rewards.close()
                raise

    def _length_of_training(self) -> tuple[int, Position | None]:
        """Under group filtering a step takes any number of rows, so the epochs may end before the steps do."""
        config, size = self.config, self.config.prompts_per_round
        if not self.train:
            return 0, None
        key = "data.train_batch_size" if size == config.data.train_batch_size else "data.gen_batch_size"
        steps = count_steps(config, len(self.train), size, key)
        if config.trainer.total_training_steps or not config.algorithm.filter_groups.enable:
            return steps, None
        return steps, Position(config.trainer.total_epochs - 1, len(self.train) // size * size)

    def _check_combinations(self) -> None:
        bits, key = self.config.rollout.quantization, "actor_rollout_ref.rollout.quantization"
        if bits and self.tokenizer.processor:
            raise InputError(f"{key}={bits}: vision models are not supported in 8 bits.")
        if bits == "int8" and self.shapes["actor"].has_experts:
            raise InputError(f"{key}=int8 covers only dense layers. For a mixture of experts, use fp8.")
        if not any(prompts.most_images for prompts in self._sets):
            return
        if self._reward_model:
            raise InputError("reward.reward_model.enable: a reward model cannot score prompts with images.")
        if (
            "critic" in self.sources
            and self.sources["critic"].config().model_type != self.sources["actor"].config().model_type
        ):
            raise InputError("critic.model.path: with images, the critic must be of the actor's family.")

    def _has_function(self) -> bool:
        """Without any other source of scores, every row must have a built-in scorer."""
        if self.config.reward.custom_reward_function.path:
            return True
        if self._reward_model:
            return self.val is not None and _unscored(self.val) is None
        if not self.config.rollout.agent.agent_loop_config_path:  # such a loop may score its own episodes
            for prompts in self._sets:
                if problem := _unscored(prompts):
                    raise problem
        return True

    def describe(self) -> str:
        config, sampling = self.config, Sampling.of(self.config.rollout, self.config.rollout.ignore_eos)
        prompts, mini, n = config.data.train_batch_size, config.actor.ppo_mini_batch_size or 1, config.rollout.n
        return (
            f"Data: {len(self.train or ())} training rows, {len(self.val or ())} validation rows.\n"
            f"Steps: {self.total_steps}, each of {prompts} prompts x {n} = {prompts * n} responses, in "
            f"{math.ceil(prompts / mini) * (config.actor.ppo_epochs or 1)} update(s) of {mini} prompts "
            f"({mini * n} responses).\n"
            f"Sampling: {sampling.describe(self.tokenizer.stop_ids)}, at most {config.data.max_response_length} tokens."
        )

    def plan(self, hardware: Hardware) -> Plan:
        plan = make_plan(self.config, hardware, self.shapes, self.longest)
        assert plan.engine is not None
        if plan.engine.name == "native" and self.config.trainer.check_models:
            admit_to_native_engine(self.sources["actor"])
        return replace(plan, engine=replace(plan.engine, most_images=max(each.most_images for each in self._sets)))

    def start(self, pool: ResourcePool, plan: Plan) -> PpoTrainer:
        config, policy, vocabulary = self.config, self.sources["actor"], self.shapes["actor"].vocabulary
        head, models = (vocabulary, Sampling.of(config.rollout).temperature), plan.models
        reference = critic = judge = None
        if model := self._reward_model:
            model.source.weight_files()
            group = WorkerGroup(pool, "reward model", RewardModelWorker, model.source, models["reward model"])
            judge = partial(model.scores, group)
        actor = start_actor(pool, config, policy, plan, *head)
        if config.needs_reference_model:
            reference = WorkerGroup(pool, "reference", ReferenceWorker, policy, models["reference"], *head)
        if config.uses_critic:
            critic = WorkerGroup(pool, "critic", CriticWorker, self.sources["critic"], models["critic"], config.critic)
        engine = plan.engine, config.rollout, vocabulary, self.tokenizer.stop_ids
        rollout = WorkerGroup(pool, "rollout", RolloutWorker, *engine)
        if self._agents:
            rollout.add_agents(config, self.tokenizer)
        scoring = Scoring(config, self.tokenizer, self.rewards, judge, pool.check_stop)
        sampler = Sampler(config, rollout, scoring, self._agents)
        return self._trainer_class(self, plan, Roles(actor, reference, critic), sampler, pool.check_stop)

    def close(self) -> None:
        if self.rewards:
            self.rewards.close()


def _unscored(prompts: Prompts) -> InputError | None:
    """Why the built-in scorers cannot serve these rows."""
    for (source, has_answer), record in prompts.examples.items():
        if (scorer := scorer_for(source)) is None:
            return record.error(
                f"there is no built-in scorer for the data source {source!r}. Set reward.custom_reward_function.path, "
                f"or use one of {', '.join(SCORERS)}."
            )
        if scorer is math_verify.compute_score and not math_verify.is_installed():
            return record.error(f"the data source {source!r} needs the `math-verify` extra.")
        if not has_answer:
            return record.error("there is no ground truth (reward_model.ground_truth, or the column data.answer_key).")
    return None
