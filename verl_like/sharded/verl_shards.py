"""Reading the per-rank FSDP checkpoints that verl writes, without running what their pickles name."""

import collections
import pickle
import re
import types
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from verl_like.errors import InputError
from verl_like.parallel.torch_private import tensor_unpickler

PATTERN = "model_world_size_*_rank_*.pt"


class _Inert:
    """Stands in for DTensor's meshes and placements, which differ between versions of torch and are not needed."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Shard:
    """Stands in for the call that rebuilds a DTensor."""

    def __init__(self, rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> None:
        attributes: dict[str, Any] = {}
        for part in state if isinstance(state, tuple) else [state]:  # an object's dict, and maybe its slots
            attributes |= part or {}
        self.rows: Tensor = attributes["_local_tensor"]
        self.shape = torch.Size(arguments[2])


class _AllowList(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch.Size": torch.Size,
            "torch._utils._rebuild_tensor_v2": tensor_unpickler(),
            "torch._tensor._rebuild_from_type_v2": _Shard,
        }
        is_of_torch = module == "torch" or module.startswith("torch.")
        if not is_of_torch and f"{module}.{name}" not in stand_ins:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a checkpoint has no use for")
        return stand_ins.get(f"{module}.{name}", _Inert)


class Joined:
    """A tensor whose rows lie in the ranks' files. Like a slice of a safetensors file, `[...]` reads it."""

    def __init__(self, name: str, parts: list[Any]) -> None:
        self._name = name
        self._parts = parts

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(self._parts[0], Tensor):
            return self._parts[0][index]
        return self._whole()[index]

    def _whole(self) -> Tensor:
        """After the first copy of the model, further ranks repeat it."""
        rows = []
        for shard in self._parts:
            if not isinstance(shard, _Shard) or not shard.shape:
                break
            if shard.rows.numel():
                rows.append(shard.rows)
            if rows and (sum(map(len, rows)), *rows[0].shape[1:]) == tuple(shard.shape):
                return torch.cat(rows)
        raise InputError(f"The shards of {self._name} are not FSDP's DTensors, or do not add up to a whole.")


def open_shards(folder: Path) -> dict[str, Joined]:
    sizes = {int(re.findall(r"\d+", path.name)[0]) for path in folder.glob(PATTERN)}
    if len(sizes) != 1:
        raise InputError(f"{folder} mixes files from runs on {sorted(sizes)} ranks.")
    size = sizes.pop()
    states = [_read(folder / f"model_world_size_{size}_rank_{rank}.pt") for rank in range(size)]
    return {name: Joined(name, [state[name] for state in states]) for name in states[0]}


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError("it is a TorchScript program")  # torch.load would run it
        restricted = types.SimpleNamespace(Unpickler=_AllowList, __name__=__name__)
        return torch.load(path, "cpu", restricted, weights_only=False, mmap=True)
    except (OSError, zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
