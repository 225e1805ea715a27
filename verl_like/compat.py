"""The `verl.*` names that users' files import.

No package named `verl` is installed. The trainer calls `install` before it loads such a file, and a user's own tests
can do the same. Both functions here are public.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each of verl's modules, and the one of ours whose names it offers.
MODULES = {
    "verl": "verl_like.rewards.data_proto",
    "verl.protocol": "verl_like.rewards.data_proto",
    "verl.utils.reward_score": "verl_like.rewards.scorers",
    "verl.utils.reward_score.geo3k": "verl_like.rewards.scorers.geo3k",
    "verl.utils.reward_score.gsm8k": "verl_like.rewards.scorers.gsm8k",
    "verl.utils.reward_score.math": "verl_like.rewards.scorers.math_boxed",
    "verl.utils.reward_score.math_dapo": "verl_like.rewards.scorers.math_dapo",
    "verl.utils.reward_score.math_reward": "verl_like.rewards.scorers.math_boxed",
    "verl.utils.reward_score.math_verify": "verl_like.rewards.scorers.math_verify",
    "verl.utils.reward_score.search_r1_like_qa_em": "verl_like.rewards.scorers.search_qa",
    "verl.workers.reward_manager": "verl_like.rewards.managers",
    "verl.workers.reward_manager.abstract": "verl_like.rewards.managers",
    "verl.experimental.reward_loop.reward_manager": "verl_like.rewards.managers",
    "verl.experimental.reward_loop.reward_manager.base": "verl_like.rewards.managers",
    "verl.utils.dataset": "verl_like.data.custom",
    "verl.utils.dataset.rl_dataset": "verl_like.data.custom",
    "verl.tools.base_tool": "verl_like.agents.tools",
    "verl.tools.function_tool": "verl_like.agents.tools",
    "verl.tools.utils.function_tool": "verl_like.agents.tools",
    "verl.tools.schemas": "verl_like.agents.schemas",
    "verl.tools.gsm8k_tool": "verl_like.agents.gsm8k",
    "verl.tools.sandbox_fusion_tools": "verl_like.agents.python_tool",
    "verl.interactions.base": "verl_like.agents.interactions",
    "verl.interactions.gsm8k_interaction": "verl_like.agents.gsm8k",
    "verl.experimental.agent_loop": "verl_like.agents.loops",
    "verl.experimental.agent_loop.agent_loop": "verl_like.agents.loops",
    "verl.experimental.agent_loop.tool_agent_loop": "verl_like.agents.agent_data",
    "verl.utils.rollout_trace": "verl_like.agents.loops",
    "verl.utils.profiler": "verl_like.agents.loops",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_verl(name):
            return None
        is_parent = any(offered.startswith(name + ".") for offered in MODULES)
        if name not in MODULES and not is_parent:
            raise ModuleNotFoundError(f"{name} is not among the names that verl_like offers (docs/verl.md)", name=name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in MODULES:
            return
        ours = importlib.import_module(MODULES[module.__name__])
        for name, value in vars(ours).items():
            if not name.startswith("__") and not isinstance(value, ModuleType):
                setattr(module, name, value)


_FINDER = _Finder()
_set_aside: dict[str, ModuleType] = {}  # the modules of an installed verl that were imported before `install`


def install() -> None:
    """From now on, `import verl...` in this process gives our names, also where verl itself is installed."""
    if _FINDER not in sys.meta_path:
        _set_aside.update(_forget_verl_modules())
        sys.meta_path.insert(0, _FINDER)


def uninstall() -> None:
    """Undo `install`. What has been imported meanwhile keeps working."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
        _forget_verl_modules()
        sys.modules.update(_set_aside)
        _set_aside.clear()


def _forget_verl_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_verl(name)}


def _is_verl(module_name: str) -> bool:
    return module_name.partition(".")[0] == "verl"
