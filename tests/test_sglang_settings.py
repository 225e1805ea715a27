"""When `rollout.name=sglang` gets SGLang, and what is refused with it. No server starts here."""

import importlib.metadata
import json
import sys
from dataclasses import replace

import pytest
from test_planner import SHAPES

from support.models import tiny
from verl_like.config import load_config
from verl_like.config.rollout import RolloutConfig
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.plan import GIB, DeltaShape, EnginePlan, Hardware
from verl_like.planning.planner import make_plan
from verl_like.planning.sglang import server_python
from verl_like.rollout.sglang.arguments import server_arguments, server_environment

TWO_NODES = Hardware("cuda", "H100", 2, 2, 80 * GIB, 2048 * GIB, has_bfloat16=True, has_vllm=True)


@pytest.fixture
def python(tmp_path):
    """It answers the question for SGLang's version."""
    path = tmp_path / "python"
    path.write_text("#!/bin/sh\necho 0.5.12\n")
    path.chmod(0o755)
    return str(path)


def plan_of(shape=SHAPES["1.5B"], **rollout):
    settings = {"model.path": "model", "rollout": {"name": "sglang", "n": 2} | rollout}
    config = load_config({"actor_rollout_ref": settings, "algorithm.adv_estimator": "grpo"})
    return make_plan(config, TWO_NODES, {"actor": shape}, 1024)


def test_a_named_python_gets_sglang(python):
    plan = plan_of(sglang_python=python, tensor_model_parallel_size=2)
    assert (plan.engine.name, plan.engine.tensor_parallel, plan.engine.graphs) == ("sglang", 2, True)
    assert f"Engine: SGLang 0.5.12, run by {python}." in plan.notes


def test_without_sglang_a_script_runs_on_the_default_engine_and_is_told_so():
    plan = plan_of(repetition_penalty=1.1, engine_kwargs={"sglang": {"attention_backend": "fa3"}})
    assert plan.engine.name == "native"
    notes = "\n".join(plan.notes)
    assert "SGLang is not installed" in notes
    assert "No effect: actor_rollout_ref.rollout.engine_kwargs.sglang" in notes


@pytest.mark.parametrize(("needed", "expected"), [("transformers>=5", sys.executable), ("transformers==5.6.0", None)])
def test_the_trainers_own_python_serves_if_its_transformers_suits_sglang(monkeypatch, needed, expected):
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: ["numpy", needed])
    assert server_python(RolloutConfig()) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sglang_python": "/no/python"}, "sglang_python=/no/python: there is no such program"),
        ({"sglang_python": sys.executable}, "SGLang is not installed there"),
        ({"repetition_penalty": 1.1}, r"rollout\.repetition_penalty: SGLang does not apply it to the prompt"),
        ({"val_kwargs": {"repetition_penalty": 1.1}}, r"val_kwargs\.repetition_penalty"),
        ({"quantization": "fp8"}, "quantization=fp8 needs vLLM"),
        ({"tensor_model_parallel_size": 4}, "must lie within one node"),
        ({"engine_kwargs": {"sglang": {"host": "0.0.0.0"}}}, r"engine_kwargs\.sglang\.host is set by the trainer"),
        ({"shape": replace(SHAPES["1.5B"], delta=DeltaShape(layers=1))}, "recurrent states"),
    ],
)
def test_what_sglang_cannot_do_is_refused_in_the_plan(python, settings, message):
    with pytest.raises(InputError, match=message):
        plan_of(**{"sglang_python": python} | settings)


def test_a_server_for_gpus_gets_the_plan_and_the_devices_of_its_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # its memory saver refuses that
    monkeypatch.setenv("RANK", "3")
    environment = server_environment("/env/bin/python", tmp_path, ["2", "3"])
    assert environment["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert not environment.keys() & {"PYTORCH_CUDA_ALLOC_CONF", "RANK", "SGLANG_USE_CPU_ENGINE"}

    source = ModelSource(str(tiny()), overrides={"rope_parameters": {"rope_theta": 5.0}})
    config = RolloutConfig(engine_kwargs={"sglang": {"attention_backend": "fa3", "page_size": None}})
    arguments = server_arguments(source, EnginePlan(sleep=True, graphs=True), config, "cuda", 0)
    assert arguments["enable_memory_saver"] and not arguments["disable_cuda_graph"]
    assert arguments["attention_backend"] == "fa3"
    assert "page_size" not in arguments
    assert json.loads(arguments["json_model_override_args"]) == {"rope_parameters": source.config().rope_parameters}
