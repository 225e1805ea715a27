"""The slow, obvious forward pass that the packed one must equal: stock transformers, one sequence at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from verl_like.batch import Batch


def plain_model(folder: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_outputs(model: Any, batch: Batch, vocabulary: int, temperature: float = 1.0) -> dict[str, Tensor]:
    """`log_probs` and `entropy` of every response token; 0 where it is not trained."""
    prompts, log_probs, entropies = batch.prompts(), [], []
    for group, response in zip(batch.groups, batch.split(batch.response_ids), strict=True):
        ids = torch.cat([prompts[group], response]).long().to(model.device)
        logits = model(ids[None], use_cache=False).logits[0, len(prompts[group]) - 1 : -1, :vocabulary].cpu()
        distribution = torch.log_softmax(logits.float() / temperature, -1)
        log_probs.append(distribution.gather(1, response.long()[:, None])[:, 0])
        entropies.append(-(distribution.exp() * distribution).sum(1))
    return {"log_probs": torch.cat(log_probs) * batch.mask, "entropy": torch.cat(entropies) * batch.mask}
