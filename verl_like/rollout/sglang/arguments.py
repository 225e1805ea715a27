"""The arguments and the environment of SGLang's server, from the plan and the settings."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from verl_like.config.rollout import RolloutConfig
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.buckets import batch_sizes

SPARE_POSITIONS = 8  # SGLang keeps up to 7 positions of the context from a request
STREAM_TOKENS = 16  # in one message; a response runs up to so many tokens beyond a stop string
LOOPBACK = "lo"

# These belong to the worker's own process group and allocator.
WORKERS_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF",
)  # fmt: skip
VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",  # or it may look for a route to the outside
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONSAFEPATH": "1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # lengths were checked against the model before
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # the trainer shares the GPUs
    "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
    "SGLANG_VLM_CACHE_SIZE_MB": "0",  # new weights would not empty that cache of image features
}
CPU_VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # if it can load NCCL, it uses that on a CPU too
}
CPU_ARGUMENTS = {"attention_backend": "torch_native", "disable_overlap_schedule": True}


def server_arguments(
    source: ModelSource, plan: EnginePlan, config: RolloutConfig, device: str, seed: int
) -> dict[str, Any]:
    """Those of `ServerArgs`, without the address and the key."""
    arguments = {
        "model_path": str(source.folder().resolve()),
        "trust_remote_code": source.trust_remote_code,
        "json_model_override_args": json.dumps(_whole_overrides(source)),
        "skip_tokenizer_init": not has_vision(source.config()),
        "load_format": "dummy",
        "device": device,
        "dtype": plan.dtype,
        "tp_size": plan.tensor_parallel,
        "random_seed": seed,
        "context_length": plan.max_length + SPARE_POSITIONS,
        "max_running_requests": plan.max_requests,
        "max_total_tokens": plan.cache_tokens,
        "mem_fraction_static": 0.95,  # of what is free; the planner has sized the cache
        "max_prefill_tokens": plan.prefill_tokens,
        "chunked_prefill_size": plan.prefill_tokens if config.enable_chunked_prefill else -1,
        "disable_radix_cache": not config.enable_prefix_caching,
        "enable_memory_saver": plan.sleep and device == "cuda",
        "disable_cuda_graph": not plan.graphs,
        "cuda_graph_bs": list(config.cudagraph_capture_sizes or batch_sizes(plan.max_requests)),
        "disable_piecewise_cuda_graph": True,  # it would be compiled at every start
        "moe_runner_backend": "triton",  # others lay the weights out anew after each bucket
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "stream_interval": STREAM_TOKENS,
        "incremental_streaming_output": True,
        "skip_server_warmup": True,
        "sleep_on_idle": True,
        "log_level": "warning",
    }
    if device == "cpu":
        arguments |= CPU_ARGUMENTS
    return arguments | config.engine_kwargs.given_to_sglang


def _whole_overrides(source: ModelSource) -> dict[str, Any]:
    """The entries that `override_config` changes. SGLang replaces an entry, where the trainer merges into it."""
    stock = ModelSource(source.path, source.key, source.trust_remote_code).config().to_dict()
    changed = {name: value for name, value in source.config().to_dict().items() if value != stock.get(name)}
    return changed | {"quantization_config": None} if source.quantization() else changed  # it gets widened weights


def server_environment(python: str, folder: Path, gpus: list[str | None]) -> dict[str, str]:
    """`gpus` has an entry for each tensor-parallel rank, which is None on a CPU."""
    environment = {name: value for name, value in os.environ.items() if name not in WORKERS_VARIABLES}
    if python != sys.executable:
        environment.pop("PYTHONPATH", None)
    environment |= VARIABLES
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])  # for its ninja
    environment["TMPDIR"] = str(folder)
    # torch's store would listen on every interface.
    environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "rendezvous").as_uri()
    if None not in gpus:
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    return {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * len(gpus))} | environment | CPU_VARIABLES
