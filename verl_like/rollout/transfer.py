"""Weights from the trainer's pool to engines in other pools, broadcast in buckets over NCCL, or gloo on a CPU."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.models.weights import Weights

BUCKET_BYTES = 256 * 2**20  # a larger tensor gets a bucket of its own
ALIGNMENT = 256


class TransferFailed(Exception):
    """A member of the channel is gone."""


@dataclass(frozen=True)
class ChannelSpec:
    """How the members of a channel find each other. Member 0 sends."""

    name: str  # never used twice in one store
    store_address: tuple[str, int]
    members: int
    timeout_seconds: float


class Channel:
    """A process group of its own, beside the one of each pool. All members build it together."""

    def __init__(self, spec: ChannelSpec, member: int, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        timeout = timedelta(seconds=spec.timeout_seconds)
        store = dist.PrefixStore(spec.name, dist.TCPStore(*spec.store_address, timeout=timeout))
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        try:
            self._group = backend(store, member, spec.members, timeout)
        except RuntimeError as error:
            raise TransferFailed(str(error)) from None

    @torch.no_grad()
    def send(self, weights: Weights, bucket_bytes: int = BUCKET_BYTES) -> None:
        """At most one bucket's tensors are held at a time."""
        bucket: list[tuple[str, Tensor]] = []
        filled = 0
        for name, tensor in weights:
            if bucket and filled + tensor.nbytes > bucket_bytes:
                self._send_bucket(bucket)
                bucket = []
                filled = 0
            bucket.append((name, tensor))
            filled += _aligned(tensor.nbytes)
        if bucket:
            self._send_bucket(bucket)
        self._send_json([])

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Each bucket is received when its first tensor is asked for."""
        while contents := self._receive_json():
            memory, tensors = self._new_bucket(contents)
            self._broadcast(memory)
            yield from tensors.items()

    def _send_bucket(self, bucket: list[tuple[str, Tensor]]) -> None:
        contents = [(name, str(tensor.dtype).removeprefix("torch."), tensor.shape) for name, tensor in bucket]
        self._send_json(contents)
        memory, tensors = self._new_bucket(contents)
        for name, tensor in bucket:
            tensors[name].copy_(tensor)
        self._broadcast(memory)

    def _new_bucket(self, contents: list[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        """Its bytes, and a view of them for each name, type and shape in `contents`."""
        dtypes = [getattr(torch, dtype) for _, dtype, _ in contents]
        sizes = [
            torch.Size(shape).numel() * dtype.itemsize for (*_, shape), dtype in zip(contents, dtypes, strict=True)
        ]
        memory = torch.empty(sum(map(_aligned, sizes)), dtype=torch.uint8, device=self._device)
        tensors = {}
        start = 0
        for (name, _, shape), dtype, size in zip(contents, dtypes, sizes, strict=True):
            tensors[name] = memory[start : start + size].view(dtype).view(shape)
            start += _aligned(size)
        return memory, tensors

    def _send_json(self, value: Any) -> None:
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(text)], device=self._device))
        self._broadcast(text.to(self._device))

    def _receive_json(self) -> Any:
        length = self._broadcast(torch.zeros(1, dtype=torch.int64, device=self._device))
        text = self._broadcast(torch.empty(int(length), dtype=torch.uint8, device=self._device))
        return json.loads(text.cpu().numpy().tobytes())

    def _broadcast(self, tensor: Tensor) -> Tensor:
        try:
            self._group.broadcast([tensor]).wait()
        except RuntimeError as error:
            raise TransferFailed(str(error)) from None
        return tensor


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
