"""Checks that hold for every engine, on any device."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
import transformers
from scipy.stats import chisquare

from support.models import EOS, STOP, VOCABULARY, tiny
from verl_like.batch import Batch
from verl_like.data.tokenizer import Tokenizer
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Request, Sampling
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.stock_engine import StockEngine

GREEDY = Sampling(temperature=0.0)
TRUNCATIONS = [Sampling(0.7), Sampling(0.7, top_k=5), Sampling(0.5, top_p=0.6), Sampling(1.3, top_k=20, top_p=0.8)]


def make_requests(lengths=(1, 7, 17, 33, 20), n=2, max_tokens=24, sampling=GREEDY, seed=0):
    draw = np.random.default_rng(0)
    prompts = [draw.integers(8, VOCABULARY, length, np.int32) for length in lengths]
    return [Request(i, prompts[i // n], max_tokens, sampling, seed << 32 | i, True) for i in range(n * len(prompts))]


def native_engine(family="qwen2", device="cpu", round_steps=None, **plan):
    return native_engine_of(tiny(family), device, round_steps, **plan)


def native_engine_of(folder, device="cpu", round_steps=None, **plan):
    model = ModelSource(str(folder))
    engine = NativeEngine(torch.device(device), model, EnginePlan(**plan), VOCABULARY, (EOS, STOP), None, round_steps)
    engine.load_weights(plain_model(folder).named_parameters())
    engine.wake()
    return engine


def generate(engine, requests):
    """With an engine or a rollout group. The completions, in the order of the requests."""
    if isinstance(engine, NativeEngine | StockEngine):
        engine.add(requests)
        rounds = iter(lambda: engine.step() if engine.busy else None, None)
    else:
        rounds = engine.generate(requests)
    ended = [completion for completions in rounds for completion in completions]
    assert sorted(completion.id for completion in ended) == [request.id for request in requests]
    return sorted(ended, key=lambda completion: completion.id)


def paused_after(steps, engine, requests):
    """The completions of so many steps and of a pause, in the order of the requests."""
    engine.add(requests)
    ended = [completion for _ in range(steps) if engine.busy for completion in engine.step()]
    ended += engine.pause()
    assert not engine.busy
    assert sorted(completion.id for completion in ended) == [request.id for request in requests]
    return sorted(ended, key=lambda completion: completion.id)


def resumed(requests, completions):
    """The requests that were paused, with what they have drawn."""
    return [
        replace(request, drawn_ids=np.concatenate([request.drawn_ids, completion.token_ids]))
        for request, completion in zip(requests, completions, strict=True)
        if completion.finish_reason == "abort"
    ]


def tokens_of(completions):
    return [completion.token_ids.tolist() for completion in completions]


def transformers_greedy(folder, requests):
    model, found = plain_model(folder), {}
    options = {"do_sample": False, "top_k": None, "repetition_penalty": 1.0, "pad_token_id": 0}
    for request in requests:
        if (key := request.prompt_ids.tobytes()) not in found:
            ids, spare = (
                torch.from_numpy(request.prompt_ids)[None].long(),
                list(range(VOCABULARY, model.config.vocab_size)),
            )
            made = model.generate(ids, max_new_tokens=request.max_tokens, suppress_tokens=spare, **options)
            found[key] = made[0, ids.shape[1] :].tolist()
    return [found[request.prompt_ids.tobytes()] for request in requests]


@torch.no_grad()
def log_prob_gaps(folder, requests, completions):
    """Between the engine and a plain forward pass, per token."""
    batch = Batch.from_lists([r.prompt_ids for r in requests], range(len(requests)), [c.token_ids for c in completions])
    expected = plain_outputs(plain_model(folder), batch, VOCABULARY, requests[0].sampling.temperature or 1.0)
    return np.abs(np.concatenate([c.log_probs for c in completions]) - expected["log_probs"].numpy())


@torch.no_grad()
def processed_log_probs(folder, requests, completions):
    """Per token, from a plain forward pass and transformers' own logits processors, in vLLM's order."""
    model, expected = plain_model(folder), []
    for request, completion in zip(requests, completions, strict=True):
        sampling = request.sampling
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
                transformers.TemperatureLogitsWarper(sampling.temperature or 1.0),
                transformers.MinPLogitsWarper(sampling.min_p),
                transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
                transformers.TopPLogitsWarper(sampling.top_p),
            ]
        )
        ids = torch.from_numpy(np.concatenate([request.prompt_ids, request.drawn_ids, completion.token_ids])).long()
        logits = model(ids[None]).logits[..., :VOCABULARY]
        for place in range(len(ids) - len(completion.token_ids), len(ids)):
            scores = processors(ids[None, :place], logits[:, place - 1])
            expected.append(float(scores.log_softmax(1)[0, ids[place]]))
    return np.array(expected)


def assert_log_probs_are_right(folder, requests, completions):
    log_probs = np.concatenate([completion.log_probs for completion in completions])
    np.testing.assert_allclose(log_probs, processed_log_probs(folder, requests, completions), atol=1e-4)


def plainly_stopped(tokenizer, tokens, stop=(), stop_token_ids=()):
    """The shortest start of `tokens` that ends on one of the ids or whose whole text has one of the strings."""
    for length in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:length], special_tokens=True)
        if tokens[length - 1] in stop_token_ids or any(string in text for string in stop):
            return tokens[:length], "stop"
    return tokens, "length"


def assert_obeys_own_stops(engine, folder):
    """The stops are taken from the responses without stops, so that they fall all over a round and on the limit."""
    tokenizer = Tokenizer(folder)
    requests = make_requests([9, 20], 6, 40, Sampling(ignore_eos=True))
    unstopped = tokens_of(generate(engine, requests))
    stopping, expected = [], []
    for request, tokens in zip(requests, unstopped, strict=True):
        end = 40 - 3 * request.id
        own = {"stop": ("never said", tokenizer.decode(tokens[end - 3 : end], special_tokens=True))}
        if request.id % 4 == 1:
            own = {"stop_token_ids": (tokens[end - 1],)}
        if request.id == 2 or "\ufffd" in "".join(own.get("stop", ())):  # the random bytes were no text
            letters = [text for token in tokens[5:] if (text := tokenizer.decode([token])).isalpha()]
            own = {"stop": ("never said",) if request.id == 2 else (letters[request.id % len(letters)],)}
        stopping.append(replace(request, sampling=replace(request.sampling, **own)))
        expected.append(plainly_stopped(tokenizer, tokens, **own))
    ended = generate(engine, stopping)
    assert [(completion.token_ids.tolist(), completion.finish_reason) for completion in ended] == expected
    assert [reason for _, reason in expected].count("stop") == 11
    assert_log_probs_are_right(folder, stopping, ended)


def exact_distribution(logits, sampling):
    probabilities, order = torch.softmax(logits.double() / sampling.temperature, 0).sort(descending=True)
    if sampling.top_k:
        probabilities[sampling.top_k :] = 0
        probabilities /= probabilities.sum()
    probabilities[probabilities.cumsum(0) - probabilities >= sampling.top_p] = 0
    return (probabilities / probabilities.sum())[order.argsort()].numpy()


def assert_follows(tokens, log_probs, exact):
    """A chi-square test, with the rare tokens pooled."""
    assert exact[tokens].min() > 0
    np.testing.assert_allclose(log_probs, np.log(exact[tokens]), atol=1e-4)
    counts, expected = np.bincount(tokens, minlength=len(exact)), exact * len(tokens)
    bins = np.where(expected >= 5, np.arange(len(exact)), exact.argmax())
    used = sorted(Counter(bins.tolist()))
    assert len(used) > 1
    assert chisquare(np.bincount(bins, counts)[used], np.bincount(bins, expected)[used]).pvalue > 1e-3


def assert_samples_exactly(engine, folder, sampling, draws):
    requests = make_requests([9], draws, 1, sampling)
    with torch.no_grad():
        logits = plain_model(folder)(torch.from_numpy(requests[0].prompt_ids)[None].long()).logits[0, -1, :VOCABULARY]
    ended = generate(engine, requests)
    tokens, log_probs = (np.concatenate([getattr(c, name) for c in ended]) for name in ("token_ids", "log_probs"))
    assert_follows(tokens, log_probs, exact_distribution(logits, sampling))
