"""Runs that distil, and the plain loop that their losses and gradients must equal."""

import math
import shutil
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch

from support.models import new_folder, tiny
from support.runs import saved_tensors, toy_rows, toy_settings, train, write_rows
from support.vision import tiny_vlm
from verl_like.agents.episode import Episode
from verl_like.config import load_config
from verl_like.data.prompts import Prompts
from verl_like.models.plain import image_arguments, plain_model
from verl_like.sampling.samples import sequences_of
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.ppo_job import PpoJob

TEACHERS = "distillation.teacher_models"
LOSS = "distillation.distillation_loss"
METRICS = "actor/distillation/"
_cached_model = cache(plain_model)


def wide_teacher():
    """Unlike the student in its width, its spare ids and its family, which caps the logits."""
    return str(tiny("gemma2", seed=1, hidden_size=192, vocab_size=400, attn_logit_softcapping=None))


def narrow_teacher():
    return str(tiny("llama", seed=2, hidden_size=64, initializer_range=0.2))


@cache
def text_teacher_of_a_vlm():
    """It has the tokenizer of `tiny_vlm`, and takes no image."""
    folder = shutil.copytree(tiny("llama", seed=1), new_folder("text_teacher"), dirs_exist_ok=True)
    for file in tiny_vlm().glob("tokenizer*"):
        shutil.copy(file, folder)
    return str(folder)


def one_teacher():
    return {f"{TEACHERS}.teacher_model.model_path": wide_teacher()}


def three_teachers():
    """For the rows of `taught_rows`. The last is the actor itself."""
    return {
        f"{TEACHERS}.wide": {"model_path": wide_teacher(), "key": "source/0"},
        f"{TEACHERS}.narrow": {"model_path": narrow_teacher(), "key": ["source/1", "other"], "prompt_key": "hinted"},
        f"{TEACHERS}.itself": {"key": "source/2", "prompt_key": "hinted"},
    }


def taught_rows(rows=None):
    """Of three data sources. The column `hinted` has a longer prompt."""
    rows = rows or toy_rows(4)
    for index, row in enumerate(rows):
        hint = {"role": "system", "content": f"Hint: {'b' * index}"}
        row |= {"data_source": f"source/{index % 3}", "hinted": [hint, *row["prompt"]]}
    return rows


def settings_of(folder, changes, rows=None):
    """One step of distillation alone, without a reward function."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "distillation.enabled": True,
        f"{LOSS}.use_task_rewards": False,
        "reward.custom_reward_function.path": None,
        "data.train_files": write_rows(folder / "taught.jsonl", taught_rows(rows)),
        "A.rollout.n": 2,
        "A.actor.optim.clip_grad": 1e9,
        "trainer.total_training_steps": 1,
        "trainer.check_models": False,
    }
    return toy_settings(folder, settings | changes)


class WatchedRun:
    """The metrics, the samples and the gradient of a run's first step."""

    def __init__(self, pool, settings):
        watched = self

        class Trainer(PpoTrainer):
            def step(self, progress, timed):
                result = super().step(progress, timed)
                watched.job = self.job
                watched.samples = self.last_samples
                return result

        self.config = load_config(settings)
        self.metrics = train(pool, settings | {"trainer.save_freq": 1}, job=partial(PpoJob, trainer_class=Trainer))[1]
        folder = self.config.trainer.default_local_dir
        saved = saved_tensors(Path(folder) / "global_step_1/actor")
        prefix = "optimizer.exp_avg."
        first_moments = {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}
        self.gradients = {name: moment / 0.1 for name, moment in first_moments.items()}


def plain_token_loss(student, teacher, token, loss):
    """From the two models' log-probs at one position. Also returns that position's metrics."""
    mode = loss.loss_mode
    if mode == "forward_kl":
        return (teacher.exp() * (teacher - student)).sum(), {}
    if mode == "reverse_kl":
        return (student.exp() * (student - teacher)).sum(), {}
    if mode == "forward_kl_topk":
        return _plain_top_k(student, teacher, loss)
    d = student[token] - teacher[token]
    if mode in ("kl", "k1"):
        value = d
    elif mode == "abs":
        value = d.abs()
    elif mode in ("mse", "k2"):
        value = d * d / 2
    else:
        value = ((-d).exp() + d - 1).clamp(max=10)
    return value, {"abs_loss": abs(value.item())}


def _plain_top_k(student, teacher, loss):
    k = loss.topk or 32
    floor = -math.inf if loss.log_prob_min_clamp is None else loss.log_prob_min_clamp
    ids = teacher.argsort(descending=True)[:k].tolist()
    own_ids = student.argsort(descending=True)[:k].tolist()
    total = 0
    for token in ids:
        log_p = teacher[token].clamp(min=floor)
        log_q = student[token].clamp(min=floor)
        total = total + log_p.exp() * (log_p - log_q)
    metrics = {
        "student_mass": student[ids].exp().sum().item(),
        "teacher_mass": teacher[ids].exp().sum().item(),
        "overlap_ratio": len(set(ids) & set(own_ids)) / k,
    }
    return total.clamp(min=0), metrics


def plain_step(run):
    """The metrics and the gradient of distillation alone: stock transformers, one token at a time."""
    config = run.config
    loss = config.distillation.distillation_loss
    vocabulary = run.job.tokenizer.vocabulary
    student = plain_model(config.actor_rollout_ref.model.path)
    terms = []
    unclamped = []
    averaged = defaultdict(list)
    for sample in sequences_of(run.samples):
        completion = sample.completion
        teacher, teachers_prompt = _teacher_and_prompt(run, sample)
        ours = _logits(student, sample.prompt_ids, sample)[:, :vocabulary] / config.rollout.temperature
        theirs = _logits(teacher, teachers_prompt, sample)[:, :vocabulary].detach()
        for place, token in enumerate(completion.token_ids.tolist()):
            if isinstance(completion, Episode) and not completion.mask[place]:
                continue
            log_probs = ours[place].log_softmax(0)
            value, metrics = plain_token_loss(log_probs, theirs[place].log_softmax(0), token, loss)
            unclamped.append(value.item())
            if loss.loss_max_clamp:
                value = value.clamp(-loss.loss_max_clamp, loss.loss_max_clamp)
            if loss.use_policy_gradient:  # the ratio is 1
                value = value.detach() * (log_probs[token] - log_probs[token].detach()).exp()
            terms.append(value)
            for name, metric in metrics.items():
                averaged[name].append(metric)
    total = torch.stack(terms).mean()
    total.backward()
    metrics = {"loss": total.item(), "loss_min": min(unclamped), "loss_max": max(unclamped)}
    metrics |= {name: fmean(values) for name, values in averaged.items()}
    gradients = {name: parameter.grad for name, parameter in student.named_parameters() if parameter.grad is not None}
    return {METRICS + name: value for name, value in metrics.items()}, gradients


def _teacher_and_prompt(run, sample):
    teachers = run.config.distillation.teacher_models.values()
    (teacher,) = (teacher for teacher in teachers if not teacher.key or sample.prompt.data_source in teacher.key)
    model = _cached_model(teacher.model_path or run.config.actor_rollout_ref.model.path)
    if not teacher.prompt_key:
        return model, sample.prompt_ids
    data = run.config.data.model_copy(update={"prompt_key": teacher.prompt_key, "max_prompt_length": 2000})
    agents = run.job._agents
    prompts = Prompts(data, run.job.tokenizer, "train", *([agents.tools_for] if agents else []))
    (prompt,) = (prompts[row] for row in range(len(prompts)) if prompts[row].record.place == sample.prompt.record.place)
    return model, prompt.ids


def _logits(model, prompt, sample):
    ids = torch.tensor([*prompt.tolist(), *sample.completion.token_ids.tolist()])
    images = sample.prompt.images.pictures if sample.prompt.images else ()
    if isinstance(sample.completion, Episode):
        images += sample.completion.images
    return model(ids[None], use_cache=False, **image_arguments(model, ids, images)).logits[0, len(prompt) - 1 : -1]
