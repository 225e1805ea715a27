"""The reward's keys that have no effect beside the others."""

from collections.abc import Collection, Iterator

from verl_like.config.reward import BUILT_IN_MANAGERS, RewardConfig
from verl_like.config.section import Section

OF_A_JUDGES_POOL = ("nnodes", "n_gpus_per_node")
OF_A_JUDGE = ("rollout", "enable_resource_pool", *OF_A_JUDGES_POOL)
OF_ANY_REWARD_MODEL = ("enable", "model_path", "trust_remote_code")
OF_THE_LOCAL_SANDBOX = ("max_processes", "max_output_mb", "isolation")


def notes_on_keys(config: RewardConfig, has_judge: bool) -> Iterator[str]:
    """`has_judge` tells a generative reward model from a classifier, which only its files show."""
    model = config.reward_model
    if model.enable and has_judge:
        of_a_classifier = type(model).model_fields.keys() - {*OF_A_JUDGE, *OF_ANY_REWARD_MODEL}
        yield from _changed("reward_model", model, of_a_classifier, "the reward model is no classifier")
        if not model.enable_resource_pool:
            yield from _changed("reward_model", model, OF_A_JUDGES_POOL, "enable_resource_pool is false")
    else:
        yield from _changed("reward_model", model, OF_A_JUDGE, "no generative reward model runs")
    if not config.judge.url:
        yield from _changed("judge", config.judge, ("max_concurrent", "request_timeout"), "reward.judge.url is unset")
    if not has_judge:
        yield from _changed("judge", config.judge, ("parameters",), "there is no judge")
    sandbox = config.sandbox_fusion
    if sandbox.url:
        yield from _changed("sandbox_fusion", sandbox, OF_THE_LOCAL_SANDBOX, "code runs on a server")
    else:
        yield from _changed(
            "sandbox_fusion", sandbox, ("max_concurrent",), "each scoring process runs one test at a time"
        )
    manager = config.reward_manager
    if manager.name not in BUILT_IN_MANAGERS or not manager.is_users:
        yield from _changed("reward_manager.module", manager.module, ("name",), "reward_manager.name decides")


def _changed(key: str, section: Section, names: Collection[str], reason: str) -> Iterator[str]:
    defaults = type(section)()
    keys = [f"reward.{key}.{name}" for name in sorted(names) if getattr(section, name) != getattr(defaults, name)]
    if keys:
        yield f"No effect: {', '.join(keys)} ({reason})."
