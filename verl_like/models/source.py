"""Where a model comes from, and what can be known of it without reading its weights."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.file_download import repo_folder_name
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForTokenClassification

from verl_like.config.roles import ModelConfig
from verl_like.errors import InputError
from verl_like.models.attention import IMPLEMENTATION
from verl_like.models.blocks import blocks_of
from verl_like.models.families import head_layout, mark_windows
from verl_like.models.heads import value_layer
from verl_like.models.lora import Lora, add_adapter
from verl_like.models.shrinking import shrunken
from verl_like.models.vision import FAMILIES, Vision, has_vision
from verl_like.planning.plan import ModelShape

SIDE_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]


@dataclass(frozen=True)
class ModelSource:
    """A model as every process can find it. `key` is the setting that names it, for messages."""

    path: str
    key: str = "actor_rollout_ref.model"
    trust_remote_code: bool = False
    overrides: dict[str, Any] = field(default_factory=dict)
    values: bool = False  # a scalar head in place of the language head
    chat_template: str | None = None  # in place of the tokenizer's

    lora: Lora | None = None
    freeze_vision: bool = False
    shrunken: bool = False  # the same architecture at a tiny size, for which there are no weights

    @classmethod
    def of(cls, config: ModelConfig, key: str, values: bool = False, freeze_vision: bool = False) -> "ModelSource":
        template = getattr(config, "custom_chat_template", None)
        options = config.trust_remote_code, config.override_config, values, template, Lora.of(config), freeze_vision
        return cls(_located(config.path or ""), key, *options)

    def folder(self, weights: bool = False) -> Path:
        """The local folder. A hub id is downloaded, its weights only if asked for."""
        if Path(self.path).is_dir():
            return Path(self.path)
        if self.path.startswith(("/", ".", "~")) or self.path.count("/") > 1:
            raise InputError(f"{self.key}.path={self.path}: there is no such folder.")
        try:
            return _downloaded(self.path, weights)
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"{self.key}.path={self.path} is no folder, and the hub gave: {reason}") from None

    def hub_cache(self) -> Path | None:
        """Where a hub id's files arrive. None for a local folder."""
        if Path(self.path).is_dir():
            return None
        return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.path, repo_type="model"))

    def weight_files(self) -> list[Path]:
        folder = self.folder(weights=True)
        for name in ("model.safetensors", "pytorch_model.bin"):
            index = folder / f"{name}.index.json"
            names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.exists() else [name]
            missing = [name for name in names if not (folder / name).exists()]
            if not missing:
                return [folder / name for name in names]
            if index.exists():
                raise InputError(f"{self.key}.path: {folder / missing[0]} is missing.")
        advice = " Export the checkpoint with `python -m trainer.model_merger`." * (folder.name == "huggingface")
        raise InputError(f"{self.key}.path: {folder} has neither model.safetensors nor pytorch_model.bin.{advice}")

    def config(self) -> Any:
        folder = self.folder()
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError, StrictDataclassError) as error:
            raise InputError(f"{self.key}.path: cannot read {folder / 'config.json'}: {error}") from None
        for name, value in self.overrides.items():
            target = config if hasattr(config, name) else config.get_text_config()
            if not hasattr(target, name) and not name.endswith(("dropout", "pdrop")):
                nearest = difflib.get_close_matches(name, target.to_dict(), 1, 0)[0]
                raise InputError(f"{self.key}.override_config.{name} is not in the config. The nearest is {nearest}.")
            known: Any = getattr(target, name, None)
            if isinstance(value, dict) and hasattr(known, "to_dict"):
                known.update(value)
            else:
                setattr(target, name, known | value if isinstance(known, dict) and isinstance(value, dict) else value)
        return shrunken(config) if self.shrunken else config

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The stock skeleton with our attention."""
        config = self.config()
        self.refuse_by_config(config)
        try:
            model = self.stock_skeleton(config, dtype=dtype)
        except ValueError as error:
            raise InputError(f"{self.key}.path: cannot build a {config.model_type} model: {error}"[:400]) from None
        if not model.is_backend_compatible():
            self.refuse(config, "its layers do not all go through transformers' attention interface")
        if any(name.endswith("sinks") for name, _ in model.named_parameters()):
            self.refuse(config, "attention sinks are not supported")
        model.set_attn_implementation({"text_config": IMPLEMENTATION} if has_vision(config) else IMPLEMENTATION)
        mark_windows(model)
        return model

    def stock_skeleton(self, config: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """The model with its parameters on the meta device and its buffers real. Dropout is off for good."""
        factory = AutoModelForCausalLM
        if self.values:
            config.num_labels = 1
            factory = AutoModelForTokenClassification
        if has_vision(config):
            factory = AutoModelForImageTextToText
        with _meta_parameters():
            model = factory.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code, **options)
            if self.values and has_vision(config):  # transformers has no such class for them
                model.score = nn.Linear(model.lm_head.in_features, 1, dtype=dtype)
                del model.lm_head
        return model.eval()

    def trainable(self, dtype: torch.dtype = torch.float32, frozen_dtype: torch.dtype | None = None) -> Any:
        """The skeleton with its adapter. What is not trained asks for no gradient, and needs no master copy."""
        model = self.skeleton(dtype)
        if self.freeze_vision and has_vision(model.config):
            model.get_encoder("image").requires_grad_(False)
        if self.lora:
            head = value_layer(model) if self.values else model.get_output_embeddings()
            add_adapter(model, self.lora, self.key, head, train_head=self.values)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype if parameter.requires_grad else frozen_dtype or dtype)
        return model

    def vision(self, model: Any) -> Vision | None:
        return Vision(model, self.folder(), self.trust_remote_code) if has_vision(model.config) else None

    def shape(self, vocabulary: int) -> ModelShape:
        """`vocabulary` is the tokenizer's size."""
        model = self.trainable()
        config, blocks = model.config.get_text_config(), blocks_of(model)
        sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
        stacked = [parameter for block in blocks for parameter in block.parameters() if parameter.ndim == 3]
        per_token = getattr(config, "num_experts_per_tok", None) or 1
        unused = sum(experts.numel() * (1 - per_token / len(experts)) for experts in stacked)
        width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        total = sum(parameter.numel() for parameter in model.parameters())
        heads, kv_heads, head_dim = head_layout(config)
        return ModelShape(
            parameters=total,
            block_parameters=max(sizes),
            root_parameters=total - sum(sizes),
            active_parameters=int(sum(sizes) - unused),
            layers=len(blocks),
            hidden=config.hidden_size,
            intermediate=(width or 4 * config.hidden_size) * per_token,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocabulary=1 if self.values else min(vocabulary, config.vocab_size),
            logits=config.vocab_size,
            has_experts=bool(stacked),
            frozen_parameters=sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad),
        )

    def refuse_by_config(self, config: Any) -> None:
        text = config.get_text_config()
        if (text is not config and not has_vision(config)) or config.is_encoder_decoder:
            self.refuse(config, f"only decoder-only text models and {', '.join(FAMILIES)} are supported")
        if getattr(config, "quantization_config", None):
            self.refuse(config, "its weights are quantized")
        if text.per_layer_attributes:
            self.refuse(config, f"its layers differ in {min(text.per_layer_attributes)} (per_layer_config)")
        if getattr(text, "kv_lora_rank", None):
            self.refuse(config, "latent attention is not supported")
        if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            self.refuse(config, f"its {min(others)} layers would carry state from one packed sequence to the next")
        if not hasattr(text, "num_attention_heads"):
            self.refuse(config, "its config names no attention heads")
        rope = getattr(text, "rope_parameters", None) or {}
        for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            if parameters.get("rope_type") in ("dynamic", "longrope"):
                self.refuse(config, f"its {parameters['rope_type']} rotary scaling depends on the longest sequence")

    def refuse(self, config: Any, reason: str) -> NoReturn:
        raise InputError(f"{self.key}.path={self.path}: this {config.model_type} model cannot be trained: {reason}.")


def _located(name: str) -> str:
    """A run's folder or a checkpoint stands for the Hugging Face folder in it."""
    path = Path(name).expanduser()
    if not path.exists():
        return name
    if (latest := path / "latest_checkpointed_iteration.txt").exists() and not (path / "config.json").exists():
        path /= f"global_step_{latest.read_text().strip()}"
    inner = (path, path / "huggingface", path / "actor/huggingface")
    return str(next((folder for folder in inner if (folder / "config.json").exists()), path).resolve())


@cache
def _downloaded(repository: str, weights: bool) -> Path:
    folder = Path(snapshot_download(repository, allow_patterns=SIDE_FILES, ignore_patterns=["*/*"]))
    for pattern in ("*.safetensors", "pytorch_model*.bin") if weights else ():
        snapshot_download(repository, allow_patterns=[pattern], ignore_patterns=["*/*"])
        if any(folder.glob(pattern)):
            break
    return folder


@contextmanager
def _meta_parameters() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
