"""A generative model as the judge, on our own engines."""

from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.admission import admitted_shape
from verl_like.models.source import ModelSource
from verl_like.planning.judge import KEY, JudgeSize, as_policy, make_plan_with_judge
from verl_like.planning.plan import Hardware, ModelShape, Plan
from verl_like.rewards.resources import TokenizerFiles
from verl_like.rewards.router import Router
from verl_like.rollout.admission import with_engines
from verl_like.sampling.judge_engines import JudgeEngines, JudgeGroup
from verl_like.sampling.judge_routes import JudgeRoutes
from verl_like.workers.judge import JudgeWorker

INSTRUCTION_TOKENS = 2048  # that a judge's prompt has besides the policy's prompt and response


class JudgeModel:
    """Checked without its weights. `longest` is the policy's longest sequence."""

    def __init__(self, config: Config, source: ModelSource, longest: int) -> None:
        settings = config.reward.reward_model
        if not config.reward.has_users_code:
            raise not_a_classifier(source)
        if settings.enable_resource_pool and not settings.nnodes:
            raise InputError(f"{KEY}.enable_resource_pool=true needs {KEY}.nnodes, the nodes of the judge's pool.")
        if not config.trainer.dry_run:
            source.weight_files()  # a hub's arrive now, before any model loads
        self._config = config
        self.source = source
        self._tokenizer = Tokenizer(source.folder(), settings.trust_remote_code)
        shape = with_engines(as_policy(config), source, admitted_shape(config, source, self._tokenizer.vocabulary))
        self._size = JudgeSize(shape, self._max_length(longest))
        self._routes = JudgeRoutes(
            self._tokenizer, self._size.max_length, settings.rollout.response_length, config.rollout.seed
        )

    def router(self) -> Router:
        files = TokenizerFiles(str(self.source.folder()), f"{KEY}.model_path", self.source.trust_remote_code)
        return Router(self._routes.answer, files)

    def plan(self, hardware: Hardware, shapes: dict[str, ModelShape], longest: int) -> Plan:
        """Of the whole run."""
        return make_plan_with_judge(self._config, hardware, shapes, longest, self._size)

    def start(self, trainer_pool: ResourcePool, plan: Plan) -> JudgeEngines:
        pool = self._reserve(trainer_pool, plan.judge_pool) if plan.judge_pool else trainer_pool
        arguments = (as_policy(self._config).rollout, self._size.shape.vocabulary, self._tokenizer.stop_ids)
        group = JudgeGroup(pool, JudgeWorker, self.source, plan.judge, *arguments)
        engines = JudgeEngines(group, self._routes.questions, takes_turns=pool is trainer_pool)
        trainer_pool.cleanups.callback(engines.close)
        return engines

    def _max_length(self, longest: int) -> int:
        settings = self._config.reward.reward_model.rollout
        prompt = settings.prompt_length or longest + INSTRUCTION_TOKENS
        wanted = settings.max_model_len or prompt + settings.response_length
        positions = getattr(self.source.config().get_text_config(), "max_position_embeddings", None) or wanted
        if (settings.max_model_len or settings.prompt_length or 0) > positions:
            key = "max_model_len" if settings.max_model_len else "prompt_length"
            raise InputError(f"{KEY}.rollout.{key} exceeds the judge's {positions} positions.")
        return min(wanted, positions)

    def _reserve(self, trainer_pool: ResourcePool, hardware: Hardware) -> ResourcePool:
        try:
            pool = trainer_pool.beside(hardware.nodes, hardware.ranks_per_node)
        except InputError:
            raise InputError(
                f"{KEY}.nnodes={hardware.nodes} and n_gpus_per_node={hardware.ranks_per_node} ask for "
                f"{hardware.ranks} devices for the judge alone, and the cluster has fewer free."
            ) from None
        return trainer_pool.cleanups.enter_context(pool)


def not_a_classifier(source: ModelSource) -> InputError:
    config = source.config()
    architecture = (config.architectures or [config.model_type])[0]
    return InputError(
        f"{KEY}.model_path must be a classifier with one label, and is a {architecture}. "
        "To use it as a judge, give a reward function that takes `judge` or `reward_router_address`."
    )
