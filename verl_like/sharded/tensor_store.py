"""Sharded tensors on disk, in torch.distributed.checkpoint's format. They load on any number of ranks."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata

from verl_like.errors import InputError
from verl_like.sharded import checksums
from verl_like.sharded.checksums import Damaged
from verl_like.sharded.disk_progress import Tick, TickingFileSystem

INDEX_FILE = ".metadata"
_METADATA = "torch.distributed.checkpoint.metadata"
_ALLOWED = {
    *((_METADATA, name) for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *((_METADATA, name) for name in ("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING")),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    *(("torch", name) for name in ("Size", "float32", "bfloat16", "int64")),
    *((module, "PosixPath") for module in ("pathlib", "pathlib._local")),
}


class _AllowList(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader unpickles the index freely. Tensor data it already reads with `weights_only`."""

    def __init__(self, folder: Path, tick: Tick) -> None:
        super().__init__(folder)
        self.fs = TickingFileSystem(tick)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        metadata = read_index(Path(self.path))
        metadata.storage_meta = StorageMeta(load_id=self.load_id)
        return metadata


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, tick: Tick) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)
        self.fs = TickingFileSystem(tick)
        self._tick = tick

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """The copy in host memory that a background save writes."""
        staged: dict[str, Any] = {}
        for name, tensor in state_dict.items():
            staged |= super().stage({name: tensor})
            self._tick()
        return staged


def read_index(folder: Path) -> Metadata:
    path = folder / INDEX_FILE
    try:
        with path.open("rb") as file:
            metadata = _AllowList(file).load()
        entries = list(metadata.state_dict_metadata.values())
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise Damaged(f"{path} cannot be read: {error}.") from None
    if not all(isinstance(entry, TensorStorageMetadata) for entry in entries):
        raise Damaged(f"{path} lists something other than tensors.")
    return metadata


def write_checksums(folder: Path, rank: int, tick: Tick) -> None:
    """Each rank covers the files that it has just written, which its node still has in its cache."""
    files = list(folder.glob(f"__{rank}_*.distcp"))
    if rank == 0:
        files.append(folder / INDEX_FILE)
    checksums.write(folder, files, rank, tick)


def verify(folder: Path) -> None:
    """Without checksums, this still finds files that are missing or cut short."""
    expected_bytes: dict[str, int] = defaultdict(int)
    for place in read_index(folder).storage_data.values():
        expected_bytes[place.relative_path] = max(expected_bytes[place.relative_path], place.offset + place.length)
    for name, size in expected_bytes.items():
        file = folder / name
        if not file.is_file():
            raise Damaged(f"{file} is missing.")
        if file.stat().st_size < size:
            raise Damaged(f"{file} is damaged: it has {file.stat().st_size} of its {size} bytes.")
    checksums.verify(folder)


def start_saving(
    tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup, background: bool, tick: Tick
) -> Future[Any]:
    """In the background, the tensors are copied to host memory first and may change as soon as this returns."""
    writer = _Writer(folder, tick)
    if background:
        return cast(Future[Any], dcp.async_save(tensors, storage_writer=writer, process_group=group))
    done: Future[Any] = Future()
    try:
        done.set_result(dcp.save(tensors, storage_writer=writer, process_group=group))
    except CheckpointException as error:
        done.set_exception(error)
    return done


def failure_of(saving: Future[Any]) -> str | None:
    """Wait for a save. Returns what went wrong, if anything did."""
    error = saving.exception()
    return None if error is None else _cause(error)


def load(
    tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None = None, tick: Tick = lambda: None
) -> None:
    """Fill `tensors` in place; without `group`, in this process alone."""
    read_index(folder)  # torch would hide the reason why it cannot be read
    with _explained(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, storage_reader=_Reader(folder, tick), process_group=group, no_dist=group is None)


def read_each(folder: Path, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time."""
    index = read_index(folder).state_dict_metadata
    for name in names:
        if name not in index:
            raise InputError(f"{folder} has no tensor {name}.")
        entry = cast(TensorStorageMetadata, index[name])
        tensor = {name: torch.empty(entry.size, dtype=entry.properties.dtype)}
        load(tensor, folder)
        yield name, tensor[name]


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointException as error:
        raise Damaged(f"{folder} cannot be loaded: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    root: BaseException | None = error
    while root is not None and not isinstance(root, OSError):
        root = root.__cause__ or root.__context__
    return str(root or error)
