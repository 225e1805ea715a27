"""Each library's private names are touched in one file, and these tests fail when such a name is gone."""

import ast
import inspect

import torch

from support.batches import random_batch
from support.models import source, tiny
from support.runs import ROOT
from support.workers import inside, start_actor
from verl_like.models import transformers_private
from verl_like.models.plain import plain_model
from verl_like.parallel import torch_private

FILES = {
    "controller/ray_private.py",
    "models/lora.py",  # peft's
    "models/transformers_private.py",
    "parallel/torch_private.py",
    "rollout/sglang/launcher.py",
    "rollout/vllm/private.py",
}
PYTHONS_OWN = {"_exit", "_current_frames", "_run_exitfuncs", "_shutdown"}


def own_names(tree):
    """What a file defines itself is no library's."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def private_names(tree):
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for dotted in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                names += dotted.split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names.append(str(getattr(node.args[1], "value", "")))
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    return private - PYTHONS_OWN - own_names(tree)


def test_only_one_file_for_each_library_touches_private_names():
    package = ROOT / "verl_like"
    trees = {str(path.relative_to(package)): ast.parse(path.read_text()) for path in package.rglob("*.py")}
    found = {path: private_names(tree) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names and path not in FILES} == {}
    assert all(found[path] for path in FILES)


def test_torchs_functions_exist():
    torch_private.configure_compiler()  # torch's configs refuse a name that they do not know
    torch_private.mark_rows_dynamic(torch.ones(2))
    assert torch_private.norms_in_one_launch([torch.ones(4), torch.ones(9)]) == [2, 3]
    assert torch.ones(1).__reduce_ex__(2)[0] is torch_private.tensor_unpickler()


def test_fsdps_state_has_the_names_that_a_reset_clears(pool):
    def reset(rank):
        root = rank.roles["actor"].model.root
        torch_private.reset_fsdp(root)
        return hasattr(root._get_fsdp_state()._fsdp_param_group.fsdp_params[0], "_unsharded_param")

    ranks = pool(1)
    start_actor(ranks, tiny()).log_probs(random_batch())
    assert inside(ranks, reset) == [True]


def test_transformers_conversions_lead_there_and_back():
    skeleton, weights = source("qwen3_moe").skeleton(), dict(plain_model(tiny("qwen3_moe")).named_parameters())
    stored = dict(transformers_private.checkpoint_names(skeleton, weights.items()))
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in stored
    converted = transformers_private.converted(skeleton, stored, weights)
    torch.testing.assert_close({name: tensor[...] for name, tensor in converted}, weights)
    assert "_weight_conversions" in inspect.getsource(transformers_private.revert_weight_conversion)


def test_pefts_layers_read_the_switch_that_turns_an_adapter_off():
    from peft.tuners.lora import LoraLayer

    assert "_disable_adapters" in inspect.getsource(LoraLayer.disable_adapters.fget)


def test_vllm_has_the_names_that_we_replace(pool):
    """In a rank, because importing vLLM's worker changes torch."""

    def replace_all(rank):
        from types import SimpleNamespace

        from vllm.model_executor.model_loader.reload import layerwise
        from vllm.v1.core.sched.scheduler import Scheduler

        from verl_like.rollout.vllm import private

        private.prepare_for_an_engine()
        private.prepare_for_a_cpu()
        private.replace_token_intake(SimpleNamespace(**vars(Scheduler)), None)
        return private.PROCESSED_MARK in inspect.getsource(layerwise)

    assert inside(pool(2, vllm=1), replace_all) == [True, True]
