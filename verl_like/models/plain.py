"""The slow, obvious forward pass that the packed one must equal: stock transformers, one sequence at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoProcessor

from verl_like.batch import Batch
from verl_like.images import EncodedImage
from verl_like.models.transformers_private import restore_config_classes
from verl_like.models.wrappers import body_of, language_model_factory


def plain_model(folder: Path | str) -> Any:
    restore_config_classes()
    factory = language_model_factory(AutoConfig.from_pretrained(folder))
    # By default, newer versions of transformers replace layers with kernels that they fetch from the hub.
    return factory.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False).eval()


def image_arguments(model: Any, ids: Tensor, images: tuple[EncodedImage, ...]) -> dict[str, Tensor]:
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None  # or text would be shifted by the last call's images
    if not images:
        return {}
    processor = AutoProcessor.from_pretrained(model.name_or_path).image_processor
    arguments = dict(processor([[image.open() for image in images]], return_tensors="pt"))
    if "image_grid_thw" in arguments:
        arguments["mm_token_type_ids"] = (ids[None] == model.config.image_token_id).int()
    return arguments


def plain_outputs(model: Any, batch: Batch, vocabulary: int, temperature: float = 1.0) -> dict[str, Tensor]:
    """`log_probs` and `entropy` of every response token; 0 where it is not trained."""
    prompts = batch.prompts()
    log_probs = []
    entropies = []
    responses = zip(batch.groups, batch.split(batch.response_ids), batch.split(batch.mask), strict=True)
    for sample, (group, response, mask) in enumerate(responses):
        prompt = prompts[group]
        images = batch.pictures[group] if batch.pictures else ()
        images += batch.reply_pictures[sample] if batch.reply_pictures else ()
        ids = torch.cat([prompt, response]).long().to(model.device)
        output = model(ids[None], use_cache=False, **image_arguments(model, ids, images))
        logits = output.logits[0, len(prompt) - 1 : -1, :vocabulary].cpu()
        distribution = torch.log_softmax(logits.float() / temperature, -1)
        labels = response.long() * mask  # a reply may hold ids that are never sampled
        log_probs.append(distribution.gather(1, labels[:, None])[:, 0])
        entropies.append(-(distribution.exp() * distribution).sum(1))
    return {"log_probs": torch.cat(log_probs) * batch.mask, "entropy": torch.cat(entropies) * batch.mask}


def plain_values(model: Any, batch: Batch) -> Tensor:
    """A value model's output one position before every response token; 0 where it is not trained. Text only."""
    prompts = batch.prompts()
    values = []
    for group, response in zip(batch.groups, batch.split(batch.response_ids), strict=True):
        prompt = prompts[group]
        ids = torch.cat([prompt, response]).long()
        if type(model).__name__.endswith("Classification"):
            outputs = model(ids[None], use_cache=False).logits
        else:  # transformers has no value model for it
            outputs = model.score(body_of(model)(ids[None], use_cache=False).last_hidden_state)
        values.append(outputs[0, len(prompt) - 1 : -1, 0])
    return torch.cat(values) * batch.mask
