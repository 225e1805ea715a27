"""The real SGLang on a CPU, as scripts/setup_sglang.sh installs it."""

import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from support.models import EOS, STOP, VOCABULARY, new_folder
from support.workers import Rollout
from verl_like.config.rollout import RolloutConfig
from verl_like.planning.plan import EnginePlan
from verl_like.workers.rollout import RolloutWorker


def sglang_python():
    """Without SGLang, the test is skipped."""
    python = Path(os.environ.get("SGLANG_PYTHON") or Path(sys.prefix, "sglang/bin/python"))
    if not python.exists():
        (pytest.fail if os.environ.get("REQUIRE_SGLANG") else pytest.skip)("run scripts/setup_sglang.sh for this test")
    return str(python)


def start_sglang(pool, **plan):
    plan = EnginePlan(**{"name": "sglang", "max_length": 512, "cache_tokens": 4096, "sleep": True} | plan)
    config = RolloutConfig(name="sglang", sglang_python=sglang_python())
    return Rollout(pool, RolloutWorker, plan, config, VOCABULARY, (EOS, STOP))


@cache
def with_published_patches(folder):
    """A tiny Qwen2.5-VL with patches of 14 pixels. SGLang takes those of any other size for finished features."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    weights = {name: tensor for name, tensor in model.state_dict().items() if "patch_embed" not in name}
    model.config.vision_config.update({"patch_size": 14, "window_size": 56})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(model.config)
    model.load_state_dict(weights, strict=False)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    pixels = {"shortest_edge": 4 * 28 * 28, "longest_edge": 16 * 28 * 28}
    processor.image_processor = transformers.Qwen2VLImageProcessor(size=pixels)
    changed = new_folder("patches")
    model.save_pretrained(changed)
    processor.save_pretrained(changed)
    return changed
