"""The inputs of a reinforcement-learning run, checked before any model loads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from verl_like.agents.registry import Agents
from verl_like.algorithms.advantages import estimator_of
from verl_like.algorithms.policy_losses import policy_loss_of
from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import RewardModelGroup
from verl_like.data.order import Position
from verl_like.data.prompts import Prompts, no_agents
from verl_like.errors import InputError
from verl_like.models.admission import admitted_shape
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Hardware, ModelShape, Plan
from verl_like.planning.planner import make_plan
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.router import Router
from verl_like.rollout.admission import with_engines
from verl_like.rollout.sampling import Sampling, check_stop_ids
from verl_like.sampling.groups import GroupMaker
from verl_like.sampling.judge_model import JudgeModel, not_a_classifier
from verl_like.sampling.reward_model import RewardModel, is_classifier, source_of
from verl_like.sampling.reward_start import scores_training, start_reward_function
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Scoring
from verl_like.sampling.service import RolloutService
from verl_like.sampling.staleness import StalenessBound
from verl_like.trainer.engines import EngineStarter
from verl_like.trainer.inputs import check_length, count_steps, policy_and_tokenizer
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.replay_check import check_engine_reports, check_replay
from verl_like.trainer.roles import start_roles
from verl_like.trainer.teacher_inputs import Teachers
from verl_like.workers.frozen import RewardModelWorker


class PpoJob:
    def __init__(self, config: Config, trainer_class: type[PpoTrainer] = PpoTrainer) -> None:
        self.config = config
        self._trainer_class = trainer_class
        # Users' own estimator and loss must load.
        estimator_of(config.algorithm)
        policy_loss_of(config.actor)

        policy, self.tokenizer = policy_and_tokenizer(config)
        check_stop_ids(config.rollout, self.tokenizer.vocabulary)
        self.sources = self._trained_sources(policy)
        self.shapes = self._admitted_shapes()
        check_replay(config, policy)
        reward_source = source_of(config) if config.reward.reward_model.enable else None
        self._reward_model = None
        if reward_source and is_classifier(reward_source):
            self._reward_model = RewardModel(config, self.tokenizer)
            self.shapes["reward model"] = self._reward_model.shape
        self._agents = Agents(config, self.tokenizer) if config.rollout.runs_agents else None
        if self._agents:
            self._agents.check()

        self.train = None if config.trainer.val_only else self._read_prompts("train")
        self.val = self._read_prompts("val") if config.trainer.validates else None
        self._row_sets = [prompts for prompts in (self.train, self.val) if prompts]
        self.total_steps, self.last_position = self._length_of_training()
        self.longest = self._longest_sequence()
        for source in self.sources.values():
            check_length(source, self.longest, "Lower data.max_response_length")
        self._check_quantization()
        self._check_images()
        self._teachers = None
        if config.distils and self.train:
            self._teachers = Teachers(config, policy, self.tokenizer, self.train, self.longest)
            self.shapes |= self._teachers.shapes
        self._judge = None
        if reward_source and not self._reward_model:
            self._judge = JudgeModel(config, reward_source, self.longest)
        self._start_rewards()

    def describe(self) -> str:
        config = self.config
        prompts = config.data.train_batch_size
        mini_batch = config.actor.ppo_mini_batch_size or 1
        updates = math.ceil(prompts / mini_batch) * (config.actor.ppo_epochs or 1)
        n = config.rollout.n
        sampling = Sampling.of(config.rollout, config.rollout.ignore_eos)
        return (
            f"Data: {len(self.train or ())} training rows, {len(self.val or ())} validation rows.\n"
            f"Steps: {self.total_steps}, each of {prompts} prompts x {n} = {prompts * n} responses, in "
            f"{updates} update(s) of {mini_batch} prompts ({mini_batch * n} responses).\n"
            f"Sampling: {sampling.describe(self.tokenizer.stop_ids)}, at most {config.data.max_response_length} tokens."
        )

    def plan(self, hardware: Hardware) -> Plan:
        if self._judge:
            plan = self._judge.plan(hardware, self.shapes, self.longest)
        else:
            plan = make_plan(self.config, hardware, self.shapes, self.longest)
        assert plan.engine is not None
        check_engine_reports(self.config, plan.engine.name)
        notes = list(plan.notes)
        if self.config.trainer.v1.is_async:
            notes.append(StalenessBound.of(self.config, plan, self.total_steps).describe())
        most_images = max(prompts.most_images for prompts in self._row_sets)
        return replace(plan, engine=replace(plan.engine, most_images=most_images), notes=notes)

    def start(self, pool: ResourcePool, plan: Plan) -> PpoTrainer:
        config = self.config
        vocabulary = self.shapes["actor"].vocabulary
        assert plan.engine is not None
        starter = EngineStarter(pool, config, plan.engine, self.sources["actor"], self.tokenizer, vocabulary)
        separate = starter.separate(plan.engine_pool) if plan.engine_pool else None
        scoring = Scoring(config, self.tokenizer, self.rewards, self._start_reward_model(pool, plan), pool.check_stop)
        scoring.scores_training = scores_training(config, self.train)
        roles = start_roles(pool, config, self.sources, plan, vocabulary, self._teachers)
        service = RolloutService(separate or starter.colocated(), scoring, pool.check_stop)
        scoring.router = self._router
        scoring.judge = self._judge.start(pool, plan) if self._judge else None
        if separate:
            separate.wait_until_built()
            pool.while_waiting = service.tend
        sampler = Sampler(service, GroupMaker(config, self._agents))
        return self._trainer_class(self, plan, roles, sampler, pool.check_stop)

    def close(self) -> None:
        if self.rewards:
            self.rewards.close()
        if self._router:
            self._router.close()

    def _start_rewards(self) -> None:
        reward = self.config.reward
        self.rewards: RewardPool | None = None
        self._router = self._judge.router() if self._judge else None
        if reward.judge.url:
            self._router = Router.to_server(reward)
        try:
            self.rewards = start_reward_function(self.config, self.tokenizer, self.train, self.val, self._router)
            asks = self.rewards and (self.rewards.needs.takes_judge or self.rewards.needs.takes_address)
            if self._judge and not asks:
                raise not_a_classifier(self._judge.source)
            if self._router and not (asks and reward.has_users_code):
                raise InputError(
                    "reward.judge.url needs a reward function that takes `judge` or `reward_router_address`."
                )
        except BaseException:
            self.close()
            raise

    def _trained_sources(self, policy: ModelSource) -> dict[str, ModelSource]:
        sources = {"actor": policy}
        if self.config.uses_critic:
            sources["critic"] = ModelSource.of(self.config.critic.model, "critic.model", True, policy.freeze_vision)
        return sources

    def _admitted_shapes(self) -> dict[str, ModelShape]:
        vocabulary = self.tokenizer.vocabulary
        shapes = {role: admitted_shape(self.config, source, vocabulary) for role, source in self.sources.items()}
        shapes["actor"] = with_engines(self.config, self.sources["actor"], shapes["actor"])
        if "critic" in shapes and shapes["critic"].logits < shapes["actor"].vocabulary:
            raise InputError("critic.model.path has fewer tokens than the actor; they must share a tokenizer.")
        return shapes

    def _read_prompts(self, split: str) -> Prompts:
        tools_for = self._agents.tools_for if self._agents else no_agents
        return Prompts(self.config.data, self.tokenizer, split, tools_for=tools_for)

    def _length_of_training(self) -> tuple[int, Position | None]:
        """Under group filtering a step takes any number of rows, so the epochs may end before the steps do."""
        config = self.config
        if not self.train:
            return 0, None
        size = config.prompts_per_round
        key = "data.train_batch_size" if size == config.data.train_batch_size else "data.gen_batch_size"
        steps = count_steps(config, len(self.train), size, key)
        if config.trainer.total_training_steps or not config.algorithm.filter_groups.enable:
            return steps, None
        return steps, Position(config.trainer.total_epochs - 1, len(self.train) // size * size)

    def _longest_sequence(self) -> int:
        config = self.config
        longest_prompt = max(prompts.longest for prompts in self._row_sets)
        if config.rollout.agent.has_own_loops:  # users' loops may build longer prompts than the rows'
            longest_prompt = config.data.max_prompt_length
        longest = longest_prompt + config.data.max_response_length
        return min(longest, config.rollout.max_model_len or longest)

    def _check_quantization(self) -> None:
        bits = self.config.rollout.quantization
        key = "actor_rollout_ref.rollout.quantization"
        if bits and self.tokenizer.processor:
            raise InputError(f"{key}={bits}: vision models are not supported in 8 bits.")
        if bits == "int8" and self.shapes["actor"].has_experts:
            raise InputError(f"{key}=int8 covers only dense layers. For a mixture of experts, use fp8.")

    def _check_images(self) -> None:
        if not any(prompts.most_images for prompts in self._row_sets):
            return
        if self._reward_model:
            raise InputError("reward.reward_model.enable: a reward model cannot score prompts with images.")
        families = {source.config().model_type for source in self.sources.values()}
        if len(families) > 1:
            raise InputError("critic.model.path: with images, the critic must be of the actor's family.")

    def _start_reward_model(self, pool: ResourcePool, plan: Plan) -> Callable[[Sequence[Sample]], list[float]] | None:
        model = self._reward_model
        if not model:
            return None
        model.source.weight_files()
        group = RewardModelGroup(pool, "reward model", RewardModelWorker, model.source, plan.models["reward model"])
        return partial(model.scores, group)
