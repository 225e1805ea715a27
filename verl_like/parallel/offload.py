"""Moving tensors off the device and back without changing their identity, so every view and reference stays valid."""

import mmap
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


class _Freed(NamedTuple):
    storage: torch.UntypedStorage
    size: int  # in bytes, before it was freed


class Offload:
    """Frees the storage behind some tensors. With `keep`, their content waits in host memory."""

    def __init__(self, keep: bool = True) -> None:
        self._keep = keep
        self._offloaded: list[_Freed] = []
        self._copies: list[Tensor] = []  # reused, because pinning memory is slow

    @property
    def in_use(self) -> bool:
        return bool(self._offloaded)

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        if self._offloaded:
            return
        storages = [local(tensor).untyped_storage() for tensor in tensors]
        distinct = {storage.data_ptr(): storage for storage in storages}  # several tensors may view one storage
        self._offloaded = [_Freed(storage, storage.nbytes()) for storage in distinct.values()]
        on_gpu = any(storage.is_cuda for storage in storages)
        if self._keep:
            self._copy_to_host(pinned=on_gpu)
        if on_gpu:
            torch.cuda.synchronize()
        for freed in self._offloaded:
            freed.storage.resize_(0)

    def restore(self) -> None:
        for index, freed in enumerate(self._offloaded):
            freed.storage.resize_(freed.size)
            if self._keep:
                _as_bytes(freed.storage).copy_(self._copies[index], non_blocking=True)
        self._offloaded = []

    def _copy_to_host(self, pinned: bool) -> None:
        sizes = [freed.size for freed in self._offloaded]
        if sizes != [copy.numel() for copy in self._copies]:
            self._copies = [_host_buffer(size, pinned) for size in sizes]
        for freed, copy in zip(self._offloaded, self._copies, strict=True):
            copy.copy_(_as_bytes(freed.storage), non_blocking=True)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _host_buffer(size: int, pinned: bool) -> Tensor:
    """Registered with CUDA by hand, because torch rounds a pinned allocation up to a power of two."""
    if not pinned or size < 2**20:
        return torch.empty(size, dtype=torch.uint8)
    buffer = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)  # whole pages of its own
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 0))
    unregister = weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    unregister.atexit = False
    return buffer
