"""What the admission checks have found out about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a Llama."""

    stock_attention: str | None = None  # "sdpa" or "eager", for a model that is not packed
    why_unpacked: str | None = None
    why_not_native: str | None = None
    in_vllm: bool = True  # looked up only if the native engine cannot serve it
    rotary_threshold: int | None = None  # the length above which its rotary frequencies change
    latent_width: int = 0  # what latent attention compresses a token's keys and values to

    def stock_bytes(self, tokens: int, logits: int, heads: int, layers: float) -> float:
        """What a pass through stock transformers holds beyond a packed one, while it keeps so many layers."""
        if not self.stock_attention:
            return 0
        all_logits = 12 * tokens * logits  # with their gradient, and a copy of the response's part
        attention_weights = 10 * heads * tokens**2 * layers if self.stock_attention == "eager" else 0
        return all_logits + attention_weights
