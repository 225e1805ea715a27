"""A response that is paused, and goes on in another engine, against one that never was."""

from dataclasses import replace

import numpy as np
import pytest

from support.engines import generate, make_requests, native_engine, paused_after, resumed, tokens_of
from support.marks import slow_except
from support.models import FAMILIES
from support.vision import FAMILIES as VISION_FAMILIES
from support.vision import batch_of, loaded_prompts, tiny_vlm
from support.workers import inside, start_actor, start_rollout
from verl_like.rollout.engine import Request, Sampling

SAMPLINGS = [Sampling(0.9), Sampling(0.7, top_k=40, min_p=0.1, repetition_penalty=1.3, stop=("a", "day"))]


def random_engine(family, draw):
    return native_engine(
        family,
        max_length=80,
        cache_tokens=int(draw.integers(500)),
        max_requests=int(draw.integers(2, 12)),
        prefill_tokens=int(draw.integers(20, 200)),
        round_steps=int(draw.integers(1, 9)),
    )


@pytest.mark.parametrize("seed", slow_except(range(30), 0, 1, 3))
def test_pauses_and_moves_change_no_token_and_no_log_prob(seed):
    draw = np.random.default_rng(seed)
    family = list(FAMILIES)[seed % len(FAMILIES)]
    lengths = [1, 17, *draw.integers(2, 60, 2)]  # no prefix at all, and one that fills its page
    requests = make_requests(lengths, 3, 40, SAMPLINGS[seed % 2], seed)
    expected = generate(native_engine(family, max_length=80), requests)

    engines = [random_engine(family, draw) for _ in range(2)]
    pieces = {request.id: [] for request in requests}
    while requests:
        engines.reverse()
        ended = paused_after(draw.integers(1, 6), engines[0], requests)
        assert engines[0].scheduler._pages.available == engines[0].scheduler.page_count - 1
        for completion in ended:
            pieces[completion.id].append(completion)
        requests = resumed(requests, ended)

    assert max(sum(len(piece.token_ids) > 0 for piece in own) for own in pieces.values()) > 1
    for whole, own in zip(expected, pieces.values(), strict=True):
        assert np.concatenate([piece.token_ids for piece in own]).tolist() == whole.token_ids.tolist()
        np.testing.assert_allclose(np.concatenate([piece.log_probs for piece in own]), whole.log_probs, atol=2e-5)
        assert own[-1].finish_reason == whole.finish_reason


def test_a_preempted_response_is_paused_with_its_tokens_and_does_not_count_as_waiting():
    engine = native_engine(max_length=128, cache_tokens=200)
    requests = make_requests((3, 5), 2, 100, Sampling(ignore_eos=True))
    engine.add(requests)
    while not engine.scheduler.preemptions:
        assert engine.step() == []
    assert engine.waiting() == []
    paused = sorted(engine.pause(), key=lambda completion: completion.id)
    assert min(map(len, tokens_of(paused))) > 16
    for start, whole in zip(tokens_of(paused), tokens_of(generate(native_engine(), requests)), strict=True):
        assert start == whole[: len(start)]


def test_a_resumed_group_prefills_and_stores_its_prompt_once():
    scheduler = native_engine().scheduler
    requests = make_requests([165], 4)
    scheduler.add([replace(request, drawn_ids=np.arange(8, 8 + 5 * request.id)) for request in requests])
    assert [len(run.ids) for run in scheduler.admit().prefills] == [164, 5, 10, 15]
    assert scheduler.page_count - 1 - scheduler._pages.available == 10 + 1 + 1 + 1 + 2


def test_a_response_that_has_used_its_tokens_is_refused():
    (request,) = make_requests([5], 1, max_tokens=4)
    with pytest.raises(ValueError, match="4 drawn already"):
        native_engine().add([replace(request, drawn_ids=np.arange(4))])


def requests_with_images(prompts):
    """Three for each prompt: a fresh one, and two that have drawn the image's placeholder among their tokens."""
    placeholder = np.bincount(prompts[0].ids).argmax()
    starts = [[], [20, placeholder, 21], [*range(30, 50), placeholder]]
    requests = []
    for prompt in prompts:
        for start in starts:
            fresh = Request(len(requests), prompt.ids, 30, Sampling(), len(requests), True, prompt.images)
            requests.append(replace(fresh, drawn_ids=np.array(start, np.int32)))
    return requests


ENGINES = {
    "native": {},
    "native, one response in each prefill": {"prefill_tokens": 1},
    "vllm": {"name": "vllm"},
}


@pytest.mark.parametrize("engine", slow_except(ENGINES, "native"))
@pytest.mark.parametrize("family", slow_except(VISION_FAMILIES, "qwen3_vl"))
def test_responses_to_images_resume_under_new_weights(pool, tmp_path, family, engine):
    """Against the trainer, because stock transformers takes no placeholder in a response."""
    prompts = loaded_prompts(tiny_vlm(family), tmp_path, (1, 0, 2))
    requests = requests_with_images(prompts)
    ranks = pool(2, vllm=int(engine == "vllm"))
    actor = start_actor(ranks, tiny_vlm(family))
    rollout = start_rollout(ranks, most_images=2, max_length=160, **ENGINES[engine])
    rollout.sync()
    inside(ranks, lambda rank: paused_after(1, rank.roles["rollout"].engine, requests))
    actor.become(tiny_vlm(family, 1))
    ended = generate(rollout, requests)

    responses = [np.concatenate([r.drawn_ids, c.token_ids]) for r, c in zip(requests, ended, strict=True)]
    batch = batch_of(prompts, [request.id // 3 for request in requests], responses)
    expected = batch.split(actor.log_probs(batch).tokens["log_probs"])
    for request, completion, log_probs in zip(requests, ended, expected, strict=True):
        np.testing.assert_allclose(completion.log_probs, log_probs[len(request.drawn_ids) :], atol=1e-4)
