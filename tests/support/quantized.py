"""The check of an 8-bit engine's weights, for any device."""

import torch

from support.batches import assert_equal
from support.workers import inside


def scale_blocks(factor):
    def scale(rank):
        from verl_like.parallel.parking import local

        model = rank.roles["actor"].model
        model.restore()
        for name, parameter in model.parameters.items():
            if "proj.weight" in name:
                local(parameter).mul_(factor)
        model.version += 1

    return scale


def engine_state(rank):
    """The 8-bit weights and their scales, and where they lie."""
    found = {name: p for name, p in rank.roles["rollout"].engine._model.named_parameters() if "proj.weight" in name}
    assert {p.element_size() for name, p in found.items() if name.endswith("weight")} == {1}
    return {name: p.detach().float().cpu().clone() for name, p in found.items()}, [p.data_ptr() for p in found.values()]


def assert_scales_are_fresh(ranks, rollout):
    """W, 4W and W. A power of two leaves a fresh load's 8-bit values as they are, and multiplies its scales."""
    states = []
    for factor in (1, 4, 0.25):
        inside(ranks, scale_blocks(factor))
        rollout.sync()
        states.append(inside(ranks, engine_state)[0])
    (first, addresses), (second, _), (third, _) = states
    assert_equal(third, first, 0)
    assert_equal(second, {name: value * (4 if name.endswith("scale") else 1) for name, value in first.items()}, 0)
    assert all(found == addresses for _, found in states)
    assert all(torch.isfinite(value).all() and value.abs().max() > 0 for value in first.values())
