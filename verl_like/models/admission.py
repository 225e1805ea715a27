"""A model is trained only if a shrunken, random copy of it gives the same results packed as in stock transformers."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.errors import InputError, summary
from verl_like.models.blocks import arrange_blocks
from verl_like.models.heads import LanguageHead, LogitRule, ValueHead
from verl_like.models.packed_model import PackedModel
from verl_like.models.packing import pack
from verl_like.models.plain import plain_outputs, plain_values
from verl_like.models.shrinking import POSITIONS, VOCABULARY, WINDOW
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision, image_parts
from verl_like.planning.plan import ModelPlan, ModelShape

log = logging.getLogger(__name__)
MOST_PARAMETERS = 200_000_000  # of a copy; more would take long
TOLERANCE = 1e-3  # of an output, and of a gradient relative to its norm; float32 rounding stays far below it
Gradients = dict[str, Tensor]


def admitted_shape(config: Config, source: ModelSource, vocabulary: int) -> ModelShape:
    """Refuses a model that cannot be shown to give the right results on packed sequences."""
    if config.trainer.check_models:
        admit(source)
    else:
        log.warning("Unchecked: nothing shows that %s.path trains correctly (trainer.check_models=false).", source.key)
    return source.shape(vocabulary)


def admit(source: ModelSource) -> None:
    """Raises an `InputError` that says what differs."""
    config = source.config()
    source.refuse_by_config(config)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        difference = _first_difference(replace(source, shrunken=True))
    if difference:
        source.refuse(config, difference)


def random_copy(source: ModelSource) -> Any:
    """The stock model of a shrunken source, with random weights and eager attention."""
    model = _text_only(source.stock_skeleton(source.config(), attn_implementation="eager"))
    count = model.num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    for name, parameter in model.named_parameters():
        random = nn.Parameter(_random_weight(name, parameter.shape), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, random)  # in place, so that tied weights stay one
    return model


def _first_difference(source: ModelSource) -> str | None:
    """Model code may raise anything, and a failure means something else to the user on either side."""
    batch = _batch()
    upstream = torch.randn(batch.num_tokens)
    try:
        packed = _text_only(source.skeleton())
        plain = random_copy(source)
        expected = _plain_outputs(plain, batch, source.values)
        expected_gradients = _gradients(expected @ upstream, plain)
    except InputError:
        raise
    except Exception as error:
        return (
            f"it cannot be checked, because a shrunken copy fails in transformers ({summary(error)}). "
            "trainer.check_models=false skips this check"
        )
    try:
        packed.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
        actual = _packed_outputs(packed, batch, source.values)
        actual_gradients = _gradients(actual @ upstream, plain)  # the two models share their parameters
    except Exception as error:
        return f"a shrunken copy runs in transformers, but not on packed sequences ({summary(error)})"
    name = "values" if source.values else "log-probs"
    difference = _output_difference(name, actual, expected, batch)
    return difference or _gradient_difference(actual_gradients, expected_gradients)


def _batch() -> Batch:
    """Two groups. Together they exceed the positions, and the longest sequence exceeds the window several times."""
    prompts = [torch.randint(VOCABULARY - 1, (length,)).tolist() for length in (2, 2 * WINDOW)]
    responses = [torch.randint(VOCABULARY - 1, (length,)).tolist() for length in (2, POSITIONS // 2, 7)]
    return Batch.from_lists(prompts, [0, 1, 1], responses)


def _text_only(model: Any) -> Any:
    if has_vision(model.config):
        for name in image_parts(model):
            delattr(model.base_model, name)
    return model


def _random_weight(name: str, shape: torch.Size) -> Tensor:
    """Large enough that attention is far from uniform, and nowhere constant."""
    if len(shape) > 1:
        return torch.randn(shape) * 0.5 / max(shape[-2:]) ** 0.5
    centre = 0.0 if name.endswith("bias") else 1.0
    return centre + 0.1 * torch.randn(shape)


def _plain_outputs(model: Any, batch: Batch, values: bool) -> Tensor:
    if values:
        return plain_values(model, batch)
    return plain_outputs(model, batch, VOCABULARY)["log_probs"]


def _packed_outputs(model: Any, batch: Batch, values: bool) -> Tensor:
    arrange_blocks(model, ModelPlan())
    head = ValueHead() if values else LanguageHead(LogitRule.of(model, VOCABULARY))
    outputs = PackedModel(model, head)(pack(batch, torch.device("cpu")))
    return outputs["values" if values else "log_probs"]


def _gradients(loss: Tensor, model: Any) -> Gradients:
    """Of the trained parameters. Some families freeze one, such as a router's bias."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))


def _output_difference(name: str, actual: Tensor, expected: Tensor, batch: Batch) -> str | None:
    errors = (actual - expected).detach().abs()
    wrong = ~(errors <= TOLERANCE)  # NaN is wrong
    if not wrong.any():
        return None
    if wrong[batch.sample_of_token == 0].any():
        where = "even in a short sequence that comes first in its pack"
    else:
        where = "in sequences that follow others in a pack, or are longer than its attention window"
    return f"on a shrunken copy, packed {name} differ from transformers' by up to {float(errors.max()):.3g}, {where}"


def _gradient_difference(actual: Gradients, expected: Gradients) -> str | None:
    largest = max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        # Some gradients are 0 by symmetry, such as that of a key's bias, and hold only rounding.
        scale = max(float(gradient.norm()), 1e-2 * largest)
        error = float((actual[name] - gradient).norm()) / scale
        if not error <= TOLERANCE:
            return f"on a shrunken copy, the packed gradient of {name} differs from transformers' by {error:.1%}"
    return None
