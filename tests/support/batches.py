"""Seeded batches, and the plain gradient that every layout must give."""

import torch

from support.models import VOCABULARY
from verl_like.algorithms.losses import actor_loss
from verl_like.algorithms.mini_batches import mini_batches
from verl_like.batch import Batch
from verl_like.config.load import load_part
from verl_like.models.plain import plain_model, plain_outputs


def actor_config(**settings):
    return load_part({"actor_rollout_ref.actor": settings}).actor


FULL_LOSS = actor_config(use_kl_loss=True, kl_loss_coef=0.1, entropy_coeff=0.01)


def random_batch(seed=0, prompt_lengths=(5, 1, 9, 12, 3), n=3, longest=11):
    """With one-token responses, untrained tokens, and every column of an update."""
    torch.manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (len(prompt_lengths) * n,))
    lengths[1::4] = 1
    prompts, responses = ([torch.randint(VOCABULARY, (k,)).tolist() for k in ks] for ks in (prompt_lengths, lengths))
    batch = Batch.from_lists(prompts, [i // n for i in range(len(lengths))], responses)
    mask = torch.rand(batch.num_tokens) > 0.15
    mask[batch.offsets[:-1]] = True
    batch = batch.with_tokens(mask=mask)
    noisy = {name: -5.6 + 0.3 * torch.randn(batch.num_tokens) for name in ("old_log_probs", "ref_log_probs")}
    return batch.with_tokens(advantages=batch.spread(torch.randn(len(batch))), **noisy)


def whole(batch, config=FULL_LOSS):
    """The batch as one mini-batch."""
    (mini_batch,) = mini_batches(batch, config, (0,))
    return mini_batch


def plain_update(folder, mini_batch, config=FULL_LOSS, temperature=1.0):
    """Outputs, metrics and gradients."""
    model = plain_model(folder)
    outputs = plain_outputs(model, mini_batch, VOCABULARY, temperature)
    loss, metrics = actor_loss(outputs, mini_batch.tokens, config)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {k: v.detach() for k, v in outputs.items()}, {k: v.item() for k, v in metrics.items()}, gradients


def assert_equal(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def relative_error(found, expected):
    flat = [torch.cat([tensors[name].flatten() for name in expected]) for tensors in (found, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def error_of(found, expected):
    """The relative error of one tensor."""
    return relative_error({0: found.detach().float()}, {0: expected.detach()})


def assert_plain(actor, folder, mini_batch, config=FULL_LOSS, temperature=1.0, tolerance=1e-5):
    """A parameter that the batch does not reach must get a gradient of zeros."""
    outputs, metrics, gradients = plain_update(folder, mini_batch, config, temperature)
    found = actor.backward(mini_batch)
    assert_equal(found.tokens, outputs)
    assert_equal({name: found.sums[name] for name in metrics}, metrics)
    for rank in actor.gradients():
        expected = {name: torch.zeros_like(rank[name]) if grad is None else grad for name, grad in gradients.items()}
        assert_equal(rank, expected, tolerance)
