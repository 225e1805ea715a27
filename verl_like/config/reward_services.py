"""Settings of what a reward calls on: the sandbox that runs code, and a judge."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator

from verl_like.config.rollout import EngineKwargs
from verl_like.config.section import Count, Dtype, Positive, Section, Share


def _web_address(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should start with http:// or https:// and a host")
    return value


Url = Annotated[str, AfterValidator(_web_address)]


class SandboxConfig(Section):
    url: Url | None = None
    """A sandbox-fusion server, with `/run_code` at the end. Unset: code runs in local processes."""
    max_concurrent: Count = 64
    """Requests to that server at once, from each scoring process."""
    run_timeout: Positive = 10.0
    """Seconds for one test."""
    memory_limit_mb: Count = 1024
    """Memory for one test."""
    max_tests: Count | None = 10
    """Only so many of a row's tests run, the first ones. Null is all."""
    all_or_nothing: bool = False
    """Score 1 if every test passes and otherwise 0, in place of the share that pass."""
    max_processes: Count = 32
    """Processes and threads of a local program."""
    max_output_mb: Positive = 16.0
    """What a local program may print, and the size of each file that it writes."""
    isolation: Literal["auto", "required", "none"] = "auto"
    """Hide the network, files and processes from local programs. `auto` warns where the kernel does not allow it."""


class JudgeConfig(Section):
    url: Url | None = None
    """An OpenAI-compatible server as the judge, such as `https://HOST/v1`."""
    model: str | None = None
    """The model's name on that server. It replaces the name in each request."""
    api_key: str | None = None
    """Sent to that server as a bearer token. Give it as `${oc.env:NAME}`."""
    tokenizer_path: str | None = None
    """That model's tokenizer, for a function that takes `reward_model_tokenizer`."""
    max_concurrent: Count = 64
    """Requests to that server at once, over the whole run."""
    request_timeout: Positive = 120.0
    """Seconds after which a request to that server is given up, and sent again."""
    parameters: dict[str, Any] = {}
    """Further fields of each request that the `judge` argument makes. The temperature is 0; null leaves a field out."""


class JudgeEngineConfig(Section):
    name: Literal["auto", "native", "hf", "vllm", "sglang"] = "auto"
    """The judge's engine in a pool of its own. On the trainer's devices it is always the native one."""
    prompt_length: Count | None = None
    """Longest prompt of the judge. Unset: the policy's longest sequence and 2,048 tokens, if its positions allow."""
    response_length: Count = 2048
    """Longest reply, unless a request sets its own limit."""
    max_model_len: Count | None = None
    """Longest prompt plus reply. Unset: the sum of these two."""
    dtype: Dtype | None = None
    """Type of its weights. Unset: the one that the actor computes in."""
    tensor_model_parallel_size: Count = 1
    """Devices per vLLM engine."""
    gpu_memory_utilization: Share | None = None
    """Share of a GPU that its weights and cache may take. Unset: the planner decides."""
    max_num_seqs: Count | None = None
    """Replies that one engine generates at once. Unset: the planner decides."""
    max_num_batched_tokens: Count | None = None
    """Prompt tokens per engine step. Unset: the planner decides."""
    enforce_eager: bool = False
    """Decode without compilation and CUDA graphs."""
    enable_chunked_prefill: bool = True
    """Let vLLM split long prompts over engine steps."""
    enable_prefix_caching: bool = True
    """Let vLLM keep the cache of what prompts have in common."""
    cudagraph_capture_sizes: tuple[Count, ...] | None = None
    """Batch sizes that get a CUDA graph. Unset: a ladder up to `max_num_seqs`."""
    engine_kwargs: EngineKwargs = EngineKwargs()
