"""A model is packed only if a shrunken, random copy of it gives the same results packed as in stock transformers."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.errors import summary
from verl_like.models.blocks import arrange_blocks
from verl_like.models.families import family_of, latent_width
from verl_like.models.heads import LanguageHead, LogitRule, ValueHead
from verl_like.models.packed_model import PackedModel
from verl_like.models.packing import pack
from verl_like.models.plain import plain_outputs, plain_values
from verl_like.models.rotary import scaling_threshold
from verl_like.models.shrinking import POSITIONS, VOCABULARY, WINDOW
from verl_like.models.source import ModelSource
from verl_like.models.stock import runs_stock
from verl_like.models.transformers_private import attention_of
from verl_like.models.unsupported import why_unpackable
from verl_like.models.vision import has_vision
from verl_like.planning.plan import ModelPlan, ModelShape
from verl_like.planning.traits import Traits

log = logging.getLogger(__name__)
MOST_PARAMETERS = 200_000_000  # of a copy; more would take long
TOLERANCE = 1e-3  # of an output, and of a gradient relative to its norm; float32 rounding stays far below it
Gradients = dict[str, Tensor]


class Unpacked(NamedTuple):
    """How a model runs that cannot be packed."""

    attention: str  # of transformers' own kinds
    reason: str


class _Uncheckable(Exception):
    pass


def admitted_shape(config: Config, source: ModelSource, vocabulary: int) -> ModelShape:
    """With the verdict of the check in its `traits`."""
    if config.trainer.check_models:
        unpacked = admit(source)
    else:
        log.warning("Unchecked: nothing shows that %s.path trains correctly (trainer.check_models=false).", source.key)
        skeleton = source.skeleton()
        reason = why_unpackable(skeleton)
        unpacked = Unpacked(attention_of(skeleton), reason) if reason else None
    text = source.config().get_text_config()
    traits = Traits(rotary_threshold=scaling_threshold(text), latent_width=latent_width(text))
    if unpacked:
        traits = replace(traits, stock_attention=unpacked.attention, why_unpacked=unpacked.reason)
    trained_as = replace(source, stock_attention=traits.stock_attention)
    return replace(trained_as.shape(vocabulary), traits=traits)


def admit(source: ModelSource) -> Unpacked | None:
    """None for a model that can be packed. Raises an `InputError` for one that cannot be trained at all."""
    config = source.config()
    source.refuse_by_config(config)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        reason = _why_unpacked(source)
        if reason is None:
            return None
        if has_vision(config):  # images reach a model only in a pack
            source.refuse(config, reason)
        return Unpacked(_stock_attention(source), reason)


def _why_unpacked(source: ModelSource) -> str | None:
    try:
        return _first_difference(source)
    except _Uncheckable as error:
        return why_unpackable(source.skeleton()) or (
            f"it cannot be checked, since a shrunken copy fails in transformers ({error}; "
            "trainer.check_models=false packs it unchecked)"
        )


def _stock_attention(source: ModelSource) -> str:
    """The kind that transformers takes by default, unless that differs from eager attention, as it does with a cap."""
    config = source.config()
    default = attention_of(source.stock_skeleton(config))
    for attention in dict.fromkeys([default, "eager"]):
        try:
            difference = _first_difference(replace(source, stock_attention=attention))
        except _Uncheckable:
            return default
        if difference is None:
            return attention
    # The trainer leaves out a sequence's last token, and the reference does not.
    source.refuse(config, f"it is no causal decoder, or does not run as one: {difference}")


def random_copy(source: ModelSource) -> Any:
    """The stock model of a shrunken source, with random weights and eager attention."""
    model = source.stock_skeleton(source.config(), attn_implementation="eager")
    count = model.num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    for name, parameter in model.named_parameters():
        random = nn.Parameter(_random_weight(name, parameter.shape), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, random)  # in place, so that tied weights stay one
    _lower_gains(model)
    return model


def _lower_gains(model: Any) -> None:
    """Where random weights make attention too sharp, rounding errors grow with every layer, beyond the tolerance."""
    norms_add_one = family_of(model.config).norms_add_one
    for module in model.modules():
        if norms_add_one and type(module).__name__.endswith("RMSNorm"):
            module.weight.data -= 1
        # In Gemma 4, only this norm scales the attention.
        if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "k_norm", None), "weight"):
            module.k_norm.weight.data /= module.k_norm.weight.shape[-1] ** 0.5


def _first_difference(source: ModelSource) -> str | None:
    """Between the trainer's pass and the reference. Model code may raise anything, on either side."""
    source = replace(source, shrunken=True)
    batch = _batch()
    upstream = torch.randn(batch.num_tokens)
    try:
        ours = source.skeleton()
        if runs_stock(ours) and not source.stock_attention:
            return why_unpackable(ours)
        plain = random_copy(source)
        expected = _plain_outputs(plain, batch, source.values)
        expected_gradients = _gradients(expected @ upstream, plain)
    except Exception as error:
        raise _Uncheckable(summary(error)) from None
    try:
        ours.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
        actual = _trainers_outputs(ours, batch, source.values)
        actual_gradients = _gradients(actual @ upstream, plain)  # the two models share their parameters
    except Exception as error:
        return f"a shrunken copy runs in transformers, but not in the trainer ({summary(error)})"
    name = "values" if source.values else "log-probs"
    difference = _output_difference(name, actual, expected, batch)
    return difference or _gradient_difference(actual_gradients, expected_gradients)


def _batch() -> Batch:
    """Two groups. Together they exceed the positions, and the longest sequence exceeds the window several times."""
    prompts = [torch.randint(VOCABULARY - 1, (length,)).tolist() for length in (2, 2 * WINDOW)]
    responses = [torch.randint(VOCABULARY - 1, (length,)).tolist() for length in (2, POSITIONS // 2, 7)]
    return Batch.from_lists(prompts, [0, 1, 1], responses)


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


def _trainers_outputs(model: Any, batch: Batch, values: bool) -> Tensor:
    arrange_blocks(model, ModelPlan())
    head = ValueHead() if values else LanguageHead(LogitRule.of(model, VOCABULARY))
    root = PackedModel(model, head)
    micro_batches = [batch.select([sample]) for sample in range(len(batch))] if runs_stock(model) else [batch]
    outputs = [root(pack(micro_batch, torch.device("cpu"))) for micro_batch in micro_batches]
    return torch.cat([output["values" if values else "log_probs"] for output in outputs])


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
    return f"on a shrunken copy, its {name} differ from transformers' by up to {float(errors.max()):.3g}, {where}"


def _gradient_difference(actual: Gradients, expected: Gradients) -> str | None:
    largest = max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        # Some gradients are 0 by symmetry, such as that of a key's bias, and hold only rounding.
        scale = max(float(gradient.norm()), 1e-2 * largest)
        error = float((actual[name] - gradient).norm()) / scale
        if not error <= TOLERANCE:
            return f"on a shrunken copy, its gradient of {name} differs from transformers' by {error:.1%}"
    return None
