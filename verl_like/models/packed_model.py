"""The module that FSDP takes as its root: it embeds, decodes and runs the head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.models.packing import Packed
from verl_like.models.vision import Images, has_vision, image_parameters
from verl_like.parallel import ulysses

Head = Callable[[Any, Tensor, Tensor], dict[str, Tensor]]


class PackedModel(nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self.head = head

    def forward(self, packed: Packed) -> dict[str, Tensor]:
        """The head's outputs for every response token of the micro-batch; 0 where a token is not trained."""
        hidden = decode(self.model, packed.input_ids, packed.position_ids, packed.segments, packed.images)
        if has_vision(self.model.config) and torch.is_grad_enabled():
            # FSDP reduces the gradients that exist, so a rank without images must have the same ones as the others.
            hidden = hidden + 0 * sum(p.flatten()[0] for p in image_parameters(self.model) if p.requires_grad)
        outputs = self.head(self.model, hidden.index_select(0, packed.predictors), packed.labels)
        for name, output in outputs.items():
            output = output.new_zeros(packed.num_response_tokens).index_copy(0, packed.places, output)
            outputs[name] = output if packed.group is None else ulysses.complete(output, packed.group)
        return outputs


def decode(
    model: Any, input_ids: Tensor, position_ids: Tensor, attend: Callable[..., Tensor], images: Images | None = None
) -> Tensor:
    """[1, tokens] to the final hidden states, [tokens, hidden]."""
    decoder = model.get_decoder()
    inputs: dict[str, Any] = {"input_ids": input_ids}
    if images:
        inputs, position_ids = images.embedded(decoder.get_input_embeddings()(input_ids)), images.positions
    return decoder(**inputs, position_ids=position_ids, use_cache=False, attend=attend).last_hidden_state.squeeze(0)
