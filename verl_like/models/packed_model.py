"""The module that FSDP takes as its root: it embeds, decodes and runs the head."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from verl_like.models.anchor import anchored
from verl_like.models.delta_layer import Recur, delta_layers
from verl_like.models.heads import Readout
from verl_like.models.packing import Packed
from verl_like.models.recurrence import Recurrence
from verl_like.models.stock import head_for, runs_stock, stock_outputs
from verl_like.models.vision import Images, has_vision, image_parameters
from verl_like.parallel import ulysses

Head = Callable[..., dict[str, Tensor]]  # of the model, the hidden states, the labels, and any readouts


class PackedModel(nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        self.model: Any = model
        self.head = head_for(model, head)
        self._taps = next((layer.conv_kernel_size for layer in delta_layers(model)), None)

    def forward(self, packed: Packed, readouts: Sequence[Readout] = ()) -> dict[str, Tensor]:
        """The head's outputs for every response token of the micro-batch; 0 where a token is not trained."""
        recur = Recurrence(packed.segments, self._taps) if self._taps else None
        hidden = decode(self.model, packed.input_ids, packed.position_ids, packed.segments, packed.images, recur)
        outputs = self.head(self.model, hidden.index_select(0, packed.predictors), packed.labels, *readouts)
        columns = {}
        for name, output in outputs.items():
            zeros = output.new_zeros(packed.num_response_tokens, *output.shape[1:])
            column = zeros.index_copy(0, packed.places, output)
            if packed.group is not None:
                column = ulysses.complete(column, packed.group)
            columns[name] = column
        return columns


def decode(
    model: Any,
    input_ids: Tensor,
    position_ids: Tensor,
    attend: Callable[..., Tensor],
    images: Images | None = None,
    recur: Recur | None = None,
) -> Tensor:
    """[1, tokens] to the final hidden states, [tokens, hidden]. A model that is not packed gives its logits."""
    if runs_stock(model):
        return stock_outputs(model, input_ids)
    decoder = model.get_decoder()
    inputs: dict[str, Any] = {"input_ids": input_ids}
    if has_vision(model.config):
        # Anchored before the first block, so that every block's input needs a gradient with or without images.
        embeddings = anchored(decoder.get_input_embeddings()(input_ids), image_parameters(model))
        inputs = images.embedded(embeddings) if images else {"inputs_embeds": embeddings}
    if images:
        position_ids = images.positions
    if recur:
        inputs["recur"] = recur
    output = decoder(**inputs, position_ids=position_ids, use_cache=False, attend=attend)
    return output.last_hidden_state.squeeze(0)
