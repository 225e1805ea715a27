"""The `verl.*` names that users' files import. They exist only in processes that load such a file."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SCORERS = "verl_like.rewards.scorers"
# Each of verl's modules, and the one of ours whose names it offers.
MODULES = {
    "verl.utils.reward_score": SCORERS,
    **{
        f"verl.utils.reward_score.{name}": f"{SCORERS}.{name}"
        for name in ("gsm8k", "math_dapo", "geo3k", "math_verify")
    },
    **{f"verl.utils.reward_score.{name}": f"{SCORERS}.math_boxed" for name in ("math", "math_reward")},
    "verl.utils.reward_score.search_r1_like_qa_em": f"{SCORERS}.search_qa",
    **dict.fromkeys(("verl.utils.dataset", "verl.utils.dataset.rl_dataset"), "verl_like.data.custom"),
    **{
        f"verl.tools.{name}": "verl_like.agents.tools" for name in ("base_tool", "function_tool", "utils.function_tool")
    },
    "verl.tools.schemas": "verl_like.agents.schemas",
    "verl.interactions.base": "verl_like.agents.interactions",
    **dict.fromkeys(("verl.tools.gsm8k_tool", "verl.interactions.gsm8k_interaction"), "verl_like.agents.gsm8k"),
    **dict.fromkeys(
        (
            "verl.experimental.agent_loop",
            "verl.experimental.agent_loop.agent_loop",
            "verl.utils.rollout_trace",
            "verl.utils.profiler",
        ),
        "verl_like.agents.loops",
    ),
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "verl":
            return None
        if not any(known == name or known.startswith(name + ".") for known in MODULES):
            raise ModuleNotFoundError(f"{name} is not among the names that verl_like offers (docs/verl.md)", name=name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        if ours := MODULES.get(module.__name__):
            offered = vars(importlib.import_module(ours)).items()
            vars(module).update((k, v) for k, v in offered if not k.startswith("__") and not isinstance(v, ModuleType))


_FINDER = _Finder()


def install() -> None:
    """These names come before those of an installed verl, whose classes the trainer could not use."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
