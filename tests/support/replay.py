"""Stock transformers with chosen experts and kept ids, one sequence at a time; and checks of what engines report."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from support.batches import FULL_LOSS
from support.engines import paused_after
from support.models import VOCABULARY, tiny
from support.workers import start_rollout
from verl_like.algorithms.losses import actor_loss
from verl_like.config.roles import RolloutConfig
from verl_like.extras import END, KEPT_IDS, ROUTES
from verl_like.models.attention import Segments
from verl_like.models.plain import plain_model
from verl_like.models.routers import routers_of, tap_routers
from verl_like.rollout.messages import Drawn
from verl_like.rollout.native.fusion import fuse_projections


class ChosenTopK(TorchFunctionMode):
    """Within a stock router, the top-k over all experts gives `chosen` for the first tokens. All else is its code."""

    def __init__(self, chosen, experts):
        super().__init__()
        self.chosen = chosen
        self.experts = experts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (self.experts,):
            return result
        indices = torch.cat([self.chosen, result.indices[len(self.chosen) :]])
        return args[0].gather(1, indices), indices


@contextmanager
def choosing(router, chosen, experts):
    def forward(hidden):
        with ChosenTopK(torch.tensor(chosen).long(), experts):
            return type(router).forward(router, hidden)

    router.forward = forward
    yield
    del router.forward


def plain_logits(model, ids, routes=None):
    with ExitStack() as stack:
        if routes is not None and len(routes):
            for layer, router in routers_of(model).items():
                stack.enter_context(choosing(router, routes[:, layer], len(router.weight)))
        return model(torch.as_tensor(ids).long()[None], use_cache=False).logits[0, :, :VOCABULARY]


@torch.no_grad()
def plain_routes(model, ids):
    """[positions, routed layers, k], with each route in ascending order."""
    chosen = []
    with ExitStack() as stack:
        for router in routers_of(model).values():
            stack.enter_context(router.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2])))
        plain_logits(model, ids)
    return torch.stack(chosen, 1).sort().values.numpy()


def kept_lists(kept_ids):
    lists = [[]]
    for entry in kept_ids.tolist():
        if entry == END:
            lists.append([])
        else:
            lists[-1].append(entry)
    return lists[:-1]


def plain_log_probs(model, batch, temperature=1.0):
    """With the batch's routes and kept ids. Also returns the entropy, which covers the whole vocabulary."""
    log_probs = []
    entropies = []
    for sample, response in enumerate(batch.split(batch.response_ids)):
        group = batch.groups[sample]
        prompt = batch.prompts()[group]
        routes = None
        if ROUTES in batch.extras:
            parts = [batch.extras[ROUTES].of_prompts[group], batch.extras[ROUTES].of_responses[sample]]
            routes = np.concatenate([part for part in parts if len(part)] or parts[:1])
        kept = [[]] * len(response)
        if KEPT_IDS in batch.extras:
            kept = kept_lists(batch.extras[KEPT_IDS].of_responses[sample])
        logits = plain_logits(model, torch.cat([prompt, response]), routes)[len(prompt) - 1 : -1] / temperature
        for row, token, ids in zip(logits, response, kept, strict=True):
            log_probs.append(row[token] - (row[ids] if ids else row).logsumexp(0))
            entropies.append(-(row.softmax(0) * row.log_softmax(0)).sum())
    return {"log_probs": torch.stack(log_probs) * batch.mask, "entropy": torch.stack(entropies) * batch.mask}


def plain_update(folder, mini_batch, temperature=1.0):
    """Outputs and gradients."""
    model = plain_model(folder)
    outputs = plain_log_probs(model, mini_batch, temperature)
    actor_loss(outputs, mini_batch.tokens, FULL_LOSS)[0].backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: output.detach() for name, output in outputs.items()}, gradients


def random_routes(batch, layers=2, experts=4, k=2):
    """For each sample's sequence. Every third ends early, and those of the last group are missing."""
    draw = np.random.default_rng(0)
    of_sequences = []
    for sample, group in enumerate(batch.groups.tolist()):
        positions = int(batch.prompt_lengths[group] + batch.lengths[sample]) - 1
        if sample % 3 == 2:
            positions -= int(batch.lengths[sample]) // 2
        routes = draw.random((positions, layers, experts)).argsort()[:, :, :k].astype(np.uint8)
        of_sequences.append(None if group == batch.num_groups - 1 else routes)
    return of_sequences


def with_random_kept_ids(batch, fewest):
    """Each token has `fewest` to 9 ids."""
    draw = np.random.default_rng(0)
    of_responses = []
    for response in batch.split(batch.response_ids):
        entries = []
        for token in response.tolist():
            others = [other for other in draw.permutation(VOCABULARY)[:10] if other != token]
            entries += [token, *others][: draw.integers(fewest, 10)]
            entries.append(END)
        of_responses.append(np.array(entries, np.int32))
    return batch.with_extra(KEPT_IDS, of_responses)


def drawn_with_pauses(engine, requests, steps):
    """The whole completions, with a pause after every so many steps."""
    drawn = dict.fromkeys(request.id for request in requests)
    left = requests
    while left:
        for completion in paused_after(steps, engine, left):
            drawn[completion.id] = Drawn.by(0, completion).after(drawn[completion.id])
        left = [drawn[request.id].resuming(request) for request in requests if drawn[request.id].is_paused]
    return [whole.completion for whole in drawn.values()]


def start_reporting_rollout(pool, **plan):
    config = RolloutConfig(enable_rollout_routing_replay=True, keep_sampling_mask=True)
    return start_rollout(pool, config, **plan)


def reporting(sampling, routes=True):
    return replace(sampling, reports_routes=routes, reports_kept=True)


def assert_routes_are_right(folder, requests, completions):
    model = plain_model(folder)
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_routes(model, np.concatenate([request.prompt_ids, completion.token_ids[:-1]]))
        assert completion.routes.dtype == np.uint8
        np.testing.assert_array_equal(np.sort(completion.routes[:, list(routers_of(model))]), expected)


@torch.no_grad()
def check_fused_routes():
    """The blocks that a GPU runs, in Triton's interpreter. The taps come after them, as in the engine."""
    from verl_like.rollout.native.fused_blocks import FusedBlocks

    ids = torch.arange(10, 17)
    model = plain_model(tiny("qwen3_moe"))
    expected = plain_routes(model, ids)
    fuse_projections(model)
    blocks = FusedBlocks(model, 16)
    taps = tap_routers(model)
    blocks(ids, torch.arange(7), Segments(*torch.tensor([[7], [0], [0]]), torch.device("cpu")))
    np.testing.assert_array_equal(torch.stack([tap.used for tap in taps.values()], 1).sort().values, expected)


@torch.no_grad()
def assert_kept_ids_explain_the_log_probs(folder, requests, completions):
    model = plain_model(folder)
    for request, completion in zip(requests, completions, strict=True):
        ids = np.concatenate([request.prompt_ids, completion.token_ids])
        logits = plain_logits(model, ids)[len(request.prompt_ids) - 1 : -1] / request.sampling.temperature
        per_token = zip(logits, kept_lists(completion.kept_ids), completion.token_ids, strict=True)
        expected = []
        for row, kept, token in per_token:
            assert kept[0] == token
            assert sorted(kept) == sorted(row.topk(len(kept)).indices.tolist())
            expected.append(float(row[token] - row[kept].logsumexp(0)))
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
