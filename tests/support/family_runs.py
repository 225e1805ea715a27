"""What every family must do with an engine, on any device."""

from functools import partial

import numpy as np
import torch

from support.engines import log_prob_gaps, make_requests
from support.models import VOCABULARY
from support.runs import column, toy_settings, train
from support.vllm_repairs import repaired_for
from support.workers import inside
from verl_like.models.families import family_of, latent_width
from verl_like.models.source import ModelSource
from verl_like.models.wrappers import is_wrapper
from verl_like.rollout.engine import Completion

NAMES = {"transformers": "hf"}
GAP = "training/rollout_probs_diff_max"


def pool_for(pool, model, engine):
    """vLLM's process groups depend on whether its first model had experts."""
    if engine != "vllm":
        return pool(1)
    return pool(1, vllm="experts" if ModelSource(str(model)).shape(VOCABULARY).has_experts else 1)


def assert_trains(ranks, folder, model, engine, changes=None):
    """Two steps, in each of which the engine has the trainer's weights. Returns the actor's checkpoint."""
    settings = {
        "A.model.path": str(model),
        "A.rollout.name": NAMES.get(engine, engine),
        "A.rollout.calculate_log_probs": True,
        "A.actor.entropy_coeff": 0.01,
        "trainer.save_freq": 2,
        "A.actor.checkpoint.save_contents": ["model", "hf_model"],
    }
    steps = train(ranks, toy_settings(folder, settings | (changes or {})))
    print(f"{model.name} with {engine}: gaps of {column(steps, GAP)}")
    assert len(column(steps, GAP)) == 2
    assert max(column(steps, GAP)) < 1e-5
    assert min(column(steps, "actor/grad_norm")) > 0
    return folder / "run/global_step_2/actor"


def assert_vllm_reads(ranks, export, dtype="float32", tolerance=1e-3):
    """From the files, as a user would serve it."""
    requests = make_requests([9, 20], n=1, max_tokens=6)
    (completions,) = inside(ranks, partial(_served_from_files, export, dtype, requests))
    assert log_prob_gaps(export, requests, completions).mean() < tolerance


def _with_the_decoders_overrides(wrapper):
    family_of(wrapper).vllm_config(wrapper)  # it changes the decoder's config in place
    return wrapper


def _served_from_files(export, dtype, requests, rank):
    from vllm import LLM, SamplingParams
    from vllm.config import VllmConfig, set_current_vllm_config

    from verl_like.rollout.vllm import arguments, private
    from verl_like.rollout.vllm.model import rotate_in_torch_on_a_cpu
    from verl_like.rollout.vllm.overrides import config_overrides, family_arguments

    private.prepare_for_an_engine()
    source = ModelSource(str(export))
    config = source.config()
    options = {"dtype": dtype, "max_model_len": 64, "kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.01}
    options |= family_arguments(source)
    if is_wrapper(config):
        options["language_model_only"] = True
    if family_of(config).published_fields(config.get_text_config()):  # as docs/models.md says
        options["hf_overrides"] = config_overrides(source, 64)
    if config.get_text_config().model_type == "ministral3":  # likewise
        options["hf_overrides"] = _with_the_decoders_overrides
    if rank.device.type == "cuda":
        options |= arguments.kernel_arguments(torch.cuda.get_device_capability()[0])
    with repaired_for(config), set_current_vllm_config(VllmConfig()):
        llm = LLM(
            str(export),
            skip_tokenizer_init=True,
            enforce_eager=True,
            distributed_executor_backend="external_launcher",
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            **options,
        )
        if latent_width(config.get_text_config()):
            llm.apply_model(rotate_in_torch_on_a_cpu)
        known = list(range(VOCABULARY))
        sampling = SamplingParams(max_tokens=6, logprobs=0, ignore_eos=True, detokenize=False)
        sampling.allowed_token_ids = known
        prompts = [{"prompt_token_ids": request.prompt_ids.tolist()} for request in requests]
        outputs = [result.outputs[0] for result in llm.generate(prompts, sampling, use_tqdm=False)]
    completions = []
    for request, output in zip(requests, outputs, strict=True):
        log_probs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        completions.append(Completion(request.id, np.array(output.token_ids), np.array(log_probs), "length"))
    return completions
