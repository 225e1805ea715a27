"""Our requests in vLLM's terms."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from verl_like.images import EncodedImage
from verl_like.rollout.engine import Request, seeds_of


def sampling_parameters(request: Request, stop_ids: Sequence[int], max_length: int, vocabulary: int) -> Any:
    """Without stop strings: the engine looks for them itself, because vLLM does not see the tokens drawn earlier."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = request.sampling
    return SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        seed=_seed(request),
        max_tokens=request.tokens_left(max_length),
        ignore_eos=True,  # only our own stop ids count
        stop_token_ids=sampling.stop_ids(stop_ids),
        logprobs=min(sampling.kept_width, vocabulary) or (0 if request.log_probs else None),
        routed_experts_prompt_start=request.first_new_route,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )


def _seed(request: Request) -> int:
    seed = request.seed
    if len(request.drawn_ids):
        # vLLM may start a request's generator afresh, and would then repeat the noise of the first tokens.
        # The 0 keeps these seeds apart from those of an episode's later turns, whose key is (seed, turn).
        (seed,) = seeds_of((seed, 0, len(request.drawn_ids)), 1)
    return seed ^ zlib.crc32(seed.to_bytes(8)[:4])  # the CPU's generator reads only 32 bits


def prompts(requests: Sequence[Request], renderer: Any) -> Iterator[dict[str, Any]]:
    """To vLLM, the tokens that were drawn earlier are the end of the prompt."""
    opened = lru_cache(1)(_opened)  # the requests of a group are adjacent
    for request in requests:
        prompt_ids = request.prompt_ids.tolist()
        prompt: dict[str, Any] = {"type": "token"}
        if request.images:  # vLLM grows each placeholder itself
            collapsed = {
                "prompt_token_ids": request.images.collapsed_ids + prompt_ids[request.images.length :],
                "multi_modal_data": {"image": opened(request.encoded_images)},
            }
            (prompt,) = renderer.render_cmpl([collapsed])
            if prompt["prompt_token_ids"] != prompt_ids:
                raise RuntimeError("vLLM and transformers turn an image into different tokens.")
        # Added only now, so that a placeholder which the model has sampled stays a token like any other.
        yield prompt | {"prompt_token_ids": prompt_ids + request.drawn_ids.tolist()}


def _opened(images: tuple[EncodedImage, ...]) -> list[Any]:
    return [image.open() for image in images]
