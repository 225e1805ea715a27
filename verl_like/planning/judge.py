"""The engine of a judge. It is sized like the policy's, from settings of its own."""

from dataclasses import dataclass, replace

from verl_like.config import Config
from verl_like.config.modes import ModeConfig
from verl_like.config.rollout import RolloutConfig
from verl_like.errors import InputError
from verl_like.planning.engine_request import EngineRequest, engine_request
from verl_like.planning.memory import usable_bytes
from verl_like.planning.plan import GIB, Hardware, ModelShape, Plan
from verl_like.planning.planner import make_plan
from verl_like.planning.settings import ROLLOUT

KEY = "reward.reward_model"
OWN_POOL = f"{KEY}.enable_resource_pool=true and {KEY}.nnodes"


@dataclass(frozen=True)
class JudgeSize:
    shape: ModelShape
    max_length: int  # of a prompt and its reply


def as_policy(config: Config) -> Config:
    """The settings of a synchronous run in which the judge is the policy, and each of a step's responses a prompt."""
    model = config.reward.reward_model
    engine = model.rollout.model_dump(exclude={"prompt_length", "response_length", "max_model_len"})
    engine["sglang_python"] = config.rollout.sglang_python
    if not model.enable_resource_pool:
        # vLLM can hand back the memory of only one engine in a process. This is the native one, or else transformers.
        engine["name"] = "hf"
    data = {
        "train_batch_size": config.prompts_per_round * config.rollout.n,
        "gen_batch_size": None,
        "max_response_length": model.rollout.response_length,
    }
    sections = {
        "data": config.data.model_copy(update=data),
        "actor_rollout_ref": config.actor_rollout_ref.model_copy(update={"rollout": RolloutConfig(**engine)}),
        "trainer": config.trainer.model_copy(update={"v1": ModeConfig()}),
    }
    return config.model_copy(update=sections)


def make_plan_with_judge(
    config: Config, hardware: Hardware, shapes: dict[str, ModelShape], longest: int, judge: JudgeSize
) -> Plan:
    model = config.reward.reward_model
    notes: list[str] = []
    if model.enable_resource_pool:
        pool = replace(hardware, nodes=model.nnodes, ranks_per_node=model.n_gpus_per_node or hardware.ranks_per_node)
        request = _request(config, pool, judge, notes)
        usable = usable_bytes(pool, communicates=pool.ranks > 1)
        engine = request.with_cache(usable - request.empty.generating, sleep=False)
        _check_fit(engine.generating, usable, f"Raise {KEY}.rollout.tensor_model_parallel_size")
        plan = make_plan(config, hardware, shapes, longest)
        plan = replace(plan, judge=engine.plan, judge_pool=pool, peaks=plan.peaks | {"judging": int(engine.generating)})
    else:
        request = _request(config, hardware, judge, notes)
        usable = usable_bytes(hardware, communicates=hardware.ranks > 1)
        _check_fit(request.with_cache(0, sleep=True).generating, usable, f"Split it over a pool, with {OWN_POOL}")
        plan = make_plan(config, hardware, shapes, longest, judge=request)
        if model.rollout.name in ("vllm", "sglang"):
            notes.append(f"Beside the policy, the judge cannot run on {model.rollout.name}. For that, set {OWN_POOL}.")
    return replace(plan, notes=[*plan.notes, *notes])


def _request(config: Config, hardware: Hardware, judge: JudgeSize, notes: list[str]) -> EngineRequest:
    own_notes: list[str] = []
    try:
        request = engine_request(as_policy(config), hardware, judge.shape, judge.max_length, own_notes)
    except InputError as error:
        raise InputError(_of_the_judge(str(error))) from None
    notes.extend(map(_of_the_judge, own_notes))
    return request


def _of_the_judge(message: str) -> str:
    return message.replace(ROLLOUT, f"{KEY}.rollout").replace("Engine:", "The judge's engine:")


def _check_fit(needed: float, usable: float, remedy: str) -> None:
    if needed > usable:
        raise InputError(
            f"The judge does not fit: it needs {needed / GIB:.1f} GiB per device, and {usable / GIB:.1f} can be used. "
            f"{remedy}; lower {KEY}.rollout.max_model_len; or serve it yourself, and set reward.judge.url."
        )
