"""Stands for SGLang's compiled kernels, which it imports on a CPU too, and of which PyPI has no CPU build.

This module and its submodules have any name, as a function that raises.
"""

import sys
from importlib.machinery import ModuleSpec

MISSING = "scalar_type"  # SGLang has a fallback for it, and would use a stand-in at once
__path__ = []


def __getattr__(name):
    if name.startswith("__") or name == MISSING:
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise NotImplementedError(f"SGLang called its kernel {name}, which the tests do not have.")

    return kernel


class Submodules:
    def find_spec(self, name, path, target=None):
        if name.startswith(f"{__name__}.") and not name.endswith(MISSING):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
