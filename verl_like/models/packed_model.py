"""The module that FSDP takes as its root: it embeds, decodes and runs the head."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from verl_like.models.packing import Packed
from verl_like.parallel import ulysses

Head = Callable[[Any, Tensor, Tensor], dict[str, Tensor]]


class PackedModel(nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self.head = head

    def forward(self, packed: Packed) -> dict[str, Tensor]:
        """The head's outputs for every response token of the micro-batch; 0 where a token is not trained."""
        hidden = decode(self.model, packed.input_ids, packed.position_ids, packed.segments)
        outputs = self.head(self.model, hidden.index_select(0, packed.predictors), packed.labels)
        for name, output in outputs.items():
            output = output.new_zeros(packed.num_response_tokens).index_copy(0, packed.places, output)
            outputs[name] = output if packed.group is None else ulysses.complete(output, packed.group)
        return outputs


def decode(model: Any, input_ids: Tensor, position_ids: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """[1, tokens] to the final hidden states, [tokens, hidden]."""
    output = model.base_model(input_ids=input_ids, position_ids=position_ids, use_cache=False, attend=attend)
    return output.last_hidden_state.squeeze(0)
