"""Weights on their way to a server, in buckets of whole blocks. Each bucket is a file, which the server reads."""

import base64
import itertools
import pickle
import re
from collections.abc import Iterator

from safetensors.torch import save_file
from torch import Tensor

from verl_like.models.weights import Weights
from verl_like.rollout.sglang.server import SglangServer

BUCKET_BYTES = 2**30  # a bucket ends with the block that fills it


def send_weights(server: SglangServer, weights: Weights, tensor_parallel: int) -> None:
    """`weights` have their checkpoint names. The server must be idle."""
    folder = server.folder / "weights"
    folder.mkdir(exist_ok=True)
    file = folder / "bucket.safetensors"
    for bucket in _buckets(weights):
        save_file(bucket, file)
        update = {"model_path": str(folder), "load_format": "safetensors", "flush_cache": False}
        server.post("/update_weights_from_disk", update)
        if tensor_parallel > 1:  # only the first rank has answered, but this route waits for all
            no_tensors = [base64.b64encode(pickle.dumps([])).decode()] * tensor_parallel
            server.post("/update_weights_from_tensor", {"serialized_named_tensors": no_tensors, "flush_cache": False})
        file.unlink()


def _buckets(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """SGLang fuses some weights of a block, and needs those together."""
    bucket: dict[str, Tensor] = {}
    for _, block in itertools.groupby(weights, lambda named: re.findall(r"\.\d+\.", named[0])[:1] or named[0]):
        if sum(tensor.nbytes for tensor in bucket.values()) >= BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket |= {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in block}
    yield bucket
