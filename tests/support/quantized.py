"""The check of an 8-bit engine's weights, for any device."""

import copy

import torch

from support.batches import assert_equal
from support.models import new_folder
from support.workers import inside
from verl_like.models.plain import plain_model


@torch.no_grad()
def scaled(folder, factor):
    model, target = plain_model(folder), new_folder("scaled")
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            parameter *= factor
    model.save_pretrained(target)
    return target


def state_of(model):
    assert {p.element_size() for name, p in model.named_parameters() if name.endswith("proj.weight")} == {1}
    return {name: tensor.float().cpu().clone() for name, tensor in model.state_dict().items()}


def synced(rank):
    """The engine's weights and scales, and where they lie."""
    model = rank.roles["rollout"].engine._model.module
    return state_of(model), [parameter.data_ptr() for parameter in model.parameters()]


def freshly_loaded(folder):
    """The same of a second model, which vLLM builds and reads from the files as a new server would."""

    def load(rank):
        from vllm.config import LoadConfig, set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        config = copy.copy(rank.roles["rollout"].engine._engine.vllm_config)
        config.model_config, config.compilation_config = map(
            copy.copy, (config.model_config, config.compilation_config)
        )
        config.model_config.model, config.compilation_config.static_forward_context = str(folder), {}
        config.load_config = LoadConfig(load_format="safetensors", use_tqdm_on_load=False)
        with set_current_vllm_config(config):
            return state_of(get_model(vllm_config=config))

    return load


def assert_each_sync_equals_a_fresh_load(ranks, actor, rollout, folder):
    """W, 4W and W."""
    addresses = []
    for weights in (folder, scaled(folder, 4), folder):
        actor.become(weights)
        rollout.sync()
        states, places = zip(*inside(ranks, synced), strict=True)
        for state, fresh in zip(states, inside(ranks, freshly_loaded(weights)), strict=True):
            assert_equal(state, fresh, 0)
        addresses.append(places)
    assert addresses[0] == addresses[1] == addresses[2]
