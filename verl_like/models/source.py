"""Where a model comes from, and what can be known of it without reading its weights."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from huggingface_hub import constants
from huggingface_hub.errors import StrictDataclassError
from huggingface_hub.file_download import repo_folder_name
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForTokenClassification,
    PreTrainedConfig,
)

from verl_like.config.roles import ModelConfig
from verl_like.errors import InputError
from verl_like.models.attention import IMPLEMENTATION
from verl_like.models.experts import use_grouped_products
from verl_like.models.families import DEFAULT, family_of, records
from verl_like.models.heads import value_layer
from verl_like.models.hub import downloaded
from verl_like.models.lora import Lora, add_adapter
from verl_like.models.quantized import drop_quantization, quantization_of
from verl_like.models.rotary import fix_frequencies
from verl_like.models.routers import route_in_float32
from verl_like.models.shape import shape_of
from verl_like.models.shrinking import shrunken
from verl_like.models.transformers_private import restore_config_classes
from verl_like.models.unsupported import why_unpackable, why_untrainable
from verl_like.models.vision import Vision, has_vision
from verl_like.models.wrappers import encoders, is_wrapper, language_model_factory, remove_encoders
from verl_like.planning.plan import ModelPlan, ModelShape

LARGEST_BUFFER = 2**26  # entries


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
    float32_routers: bool = field(default=False, kw_only=True)
    shrunken: bool = False  # the same architecture at a tiny size, without encoders, for which there are no weights
    stock_attention: str | None = None  # transformers' own, for a model that is not to be packed
    longest: int = 0  # of the run's sequences; see models/rotary.py

    @classmethod
    def of(cls, config: ModelConfig, key: str, values: bool = False, freeze_vision: bool = False) -> "ModelSource":
        return cls(
            path=_located(config.path or ""),
            key=key,
            trust_remote_code=config.trust_remote_code,
            overrides=config.override_config,
            values=values,
            chat_template=getattr(config, "custom_chat_template", None),
            lora=Lora.of(config),
            freeze_vision=freeze_vision,
            float32_routers=config.router_dtype is not None,
        )

    def as_planned(self, plan: ModelPlan) -> "ModelSource":
        return replace(self, stock_attention=plan.stock_attention, longest=plan.longest)

    def folder(self, weights: bool = False) -> Path:
        """The local folder. A hub id is downloaded, its weights only if asked for."""
        if Path(self.path).is_dir():
            return Path(self.path)
        if self.path.startswith(("/", ".", "~")) or self.path.count("/") > 1:
            raise InputError(f"{self.key}.path={self.path}: there is no such folder.")
        try:
            return downloaded(self.path, weights)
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
            if index.exists():
                return self._files_of_index(index)
            if (folder / name).exists():
                return [folder / name]
        message = f"{self.key}.path: {folder} has neither model.safetensors nor pytorch_model.bin."
        if folder.name == "huggingface":
            message += " Export the checkpoint with `python -m trainer.model_merger`."
        raise InputError(message)

    def _files_of_index(self, index: Path) -> list[Path]:
        names = set(json.loads(index.read_text())["weight_map"].values())
        files = [index.parent / name for name in sorted(names)]
        for file in files:
            if not file.exists():
                raise InputError(f"{self.key}.path: {file} is missing.")
        return files

    def config(self) -> Any:
        config = self._stored_config()
        self.apply_overrides(config)
        drop_quantization(config)
        return shrunken(config) if self.shrunken else config

    def quantization(self) -> dict[str, Any]:
        """Of the stored weights."""
        return quantization_of(self._stored_config())

    def _stored_config(self) -> Any:
        restore_config_classes()
        folder = self.folder()
        try:
            model_type = PreTrainedConfig.get_config_dict(folder)[0].get("model_type", "")
            return AutoConfig.from_pretrained(folder, trust_remote_code=self._runs_own_code(model_type))
        except (OSError, ValueError, StrictDataclassError) as error:
            raise InputError(f"{self.key}.path: cannot read {folder / 'config.json'}: {error}") from None

    def _runs_own_code(self, model_type: str) -> bool:
        return self.trust_remote_code and not records().get(model_type, DEFAULT).ships_outdated_code

    def apply_overrides(self, config: Any) -> None:
        for name, value in self.overrides.items():
            self._override(config, name, value)

    def _override(self, config: Any, name: str, value: Any) -> None:
        """A dict is merged into the dict or the sub-config that it names. Any other value replaces the entry."""
        target = config if hasattr(config, name) else config.get_text_config()
        is_dropout = name.endswith(("dropout", "pdrop"))  # scripts set these for every family
        if not hasattr(target, name) and not is_dropout:
            nearest = difflib.get_close_matches(name, target.to_dict(), n=1, cutoff=0)[0]
            raise InputError(f"{self.key}.override_config.{name} is not in the config. The nearest is {nearest}.")
        present: Any = getattr(target, name, None)
        if isinstance(value, dict) and hasattr(present, "to_dict"):
            present.update(value)
        elif isinstance(value, dict) and isinstance(present, dict):
            setattr(target, name, present | value)
        else:
            setattr(target, name, value)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The stock skeleton with our attention. One that cannot be packed stays as it is: see models/stock.py."""
        config = self.config()
        self.refuse_by_config(config)
        model = self.stock_skeleton(config, dtype, attn_implementation=self.stock_attention)
        if self.stock_attention or why_unpackable(model):
            model.runs_stock = True
        else:
            model.set_attn_implementation({"text_config": IMPLEMENTATION} if is_wrapper(config) else IMPLEMENTATION)
            family_of(config).prepare(model)
            use_grouped_products(model)
        if self.float32_routers and not route_in_float32(model):
            raise InputError(
                f"{self.key}.router_dtype (Megatron's moe_router_dtype) cannot be set for {config.model_type}, whose "
                "routers are of an unknown kind. Remove the key."
            )
        return model

    def stock_skeleton(self, config: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """The model with its parameters on the meta device and its buffers real. Dropout is off for good."""
        factory = language_model_factory(config)
        has_value_class = not is_wrapper(config) and type(config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
        has_value_class |= "AutoModelForTokenClassification" in getattr(config, "auto_map", {})
        if self.values:
            config.num_labels = 1
        if self.values and has_value_class:
            factory = AutoModelForTokenClassification
        with _meta_parameters():
            trusted = self._runs_own_code(config.model_type)
            try:
                model = factory.from_config(config, dtype=dtype, trust_remote_code=trusted, **options)
            except Exception as error:  # model code may raise anything
                raise InputError(f"{self.key}.path: cannot build a {config.model_type} model: {error}"[:400]) from None
            if self.values and not has_value_class:
                model.score = nn.Linear(model.get_output_embeddings().in_features, 1, dtype=dtype)
                model.set_output_embeddings(None)
        if self.shrunken:
            remove_encoders(model)
        fix_frequencies(model, self.longest)
        return model.eval()

    def trainable(self, dtype: torch.dtype = torch.float32, frozen_dtype: torch.dtype | None = None) -> Any:
        """The skeleton with its adapter. What is not trained asks for no gradient, and needs no master copy."""
        model = self.skeleton(dtype)
        if self.freeze_vision and has_vision(model.config):
            model.get_encoder("image").requires_grad_(False)
        if not has_vision(model.config):
            for encoder in encoders(model):  # they get no input, and only go along into the export
                encoder.requires_grad_(False)
        if self.lora:
            head = value_layer(model) if self.values else model.get_output_embeddings()
            add_adapter(model, self.lora, self.key, head, train_head=self.values)
        for parameter in model.parameters():
            if frozen_dtype and not parameter.requires_grad:
                parameter.data = parameter.data.to(frozen_dtype)
            else:
                parameter.data = parameter.data.to(dtype)
        return model

    def vision(self, model: Any) -> Vision | None:
        if not has_vision(model.config):
            return None
        return Vision(model, self.folder(), self.trust_remote_code)

    def shape(self, vocabulary: int) -> ModelShape:
        """`vocabulary` is the tokenizer's size."""
        return shape_of(self.trainable(), vocabulary=1 if self.values else vocabulary)

    def refuse_by_config(self, config: Any) -> None:
        reason = why_untrainable(config)
        if reason:
            self.refuse(config, reason)

    def refuse(self, config: Any, reason: str) -> NoReturn:
        raise InputError(f"{self.key}.path={self.path}: this {config.model_type} model cannot be trained: {reason}.")


def _located(name: str) -> str:
    """A run's folder or a checkpoint stands for the Hugging Face folder in it."""
    path = Path(name).expanduser()
    if not path.exists():
        return name
    latest = path / "latest_checkpointed_iteration.txt"
    if latest.exists() and not (path / "config.json").exists():
        path /= f"global_step_{latest.read_text().strip()}"
    for folder in (path, path / "huggingface", path / "actor/huggingface"):
        if (folder / "config.json").exists():
            return str(folder.resolve())
    return str(path.resolve())


class _ExpertsOnMeta(TorchFunctionMode):
    """A parameter exists before it can be moved, and one layer's experts may exceed the host's memory."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (torch.empty, torch.zeros):
            on_meta = function(*arguments, **keywords | {"device": "meta"})
            if on_meta.ndim == 3 and on_meta.numel() > LARGEST_BUFFER:
                return on_meta
        return function(*arguments, **keywords)


@contextmanager
def _meta_parameters() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return None  # it stays the same object, so that tied weights stay one
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _ExpertsOnMeta():
        yield
