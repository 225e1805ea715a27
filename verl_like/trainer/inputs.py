"""Checks of the model and the data against each other, for any kind of training."""

import json
from pathlib import Path

from verl_like.config import Config
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision


def policy_and_tokenizer(config: Config) -> tuple[ModelSource, Tokenizer]:
    model = config.actor_rollout_ref.model
    source = ModelSource.of(model, "actor_rollout_ref.model", freeze_vision=config.actor.freeze_vision_tower)
    images = has_vision(source.config())  # first: a folder that holds no model is named as that, not for its tokenizer
    trusted = source.trust_remote_code or config.data.trust_remote_code
    template_arguments = config.data.apply_chat_template_kwargs
    template = source.chat_template or (None if images else _processors_template(source.folder()))
    return source, Tokenizer(source.folder(), trusted, template, template_arguments, images)


def _processors_template(folder: Path) -> str | None:
    """Some wrappers keep their template in a file that only their processor reads, and text alone needs none."""
    path = folder / "chat_template.json"
    if not path.exists() or (folder / "chat_template.jinja").exists():
        return None
    return json.loads(path.read_bytes())["chat_template"]


def count_steps(config: Config, rows: int, rows_per_step: int, key: str = "data.train_batch_size") -> int:
    if rows < rows_per_step:
        raise InputError(f"{key}={rows_per_step}, but data.train_files has only {rows} usable rows. Use 1 to {rows}.")
    steps_per_epoch = rows // rows_per_step
    return config.trainer.total_training_steps or config.trainer.total_epochs * steps_per_epoch


def check_length(source: ModelSource, longest: int, advice: str) -> None:
    config = source.config().get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limit = getattr(config, "max_position_embeddings", None) or longest
    if rope.get("rope_type") == "yarn":
        original_limit = rope.get("original_max_position_embeddings", limit)
        limit = max(limit, int(rope.get("factor", 1) * original_limit))
    if rope.get("rope_type") == "dynamic":
        limit = int(rope["factor"] * limit)
    if longest > limit:
        raise InputError(
            f"Sequences can reach {longest} tokens, and {source.key}.path has {limit} positions. {advice}, or raise "
            f"{source.key}.override_config.max_position_embeddings."
        )
