"""Images in the replies of tools: their tokens, their gradient, and whole runs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from support.agents import call, tool_file
from support.batches import assert_plain, whole
from support.episodes import Stage, completion_saying
from support.marks import slow_except
from support.runs import column, toy_settings, train, write_rows
from support.vision import FAMILIES, pictured_rows, png, tiny_vlm
from support.workers import start_actor
from verl_like.agents.episode import Task
from verl_like.agents.reply_images import EpisodeImages
from verl_like.data.order import Position
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.rewards.outcome import Outcome
from verl_like.rollout.engine import Sampling
from verl_like.rollout.messages import Drawn
from verl_like.sampling.batches import batch_of
from verl_like.sampling.samples import Sample
from verl_like.sampling.stored_queue import StoredGroup, StoredQueue

CAMERA = "support.camera.Camera"


@cache
def tokenizer_of(family):
    return Tokenizer(tiny_vlm(family), images=True)


def stage_of(folder, family="qwen2_5_vl"):
    """Its first row has an image, and its second has none."""
    return Stage(folder, pictured_rows(folder, (1, 0)), (CAMERA, "look"), tokenizer=tokenizer_of(family))


def episode_of(stage, row, script, budget=1000):
    prompt = stage.prompts[row]
    task = Task(0, prompt.ids, budget, Sampling(), 0, True, prompt.images, "tool_agent", stage.agents.row_of(prompt))
    stage.runner.start([task])
    turns = iter(script)
    while True:
        requests, ended = stage.runner.news(0.05)
        stage.requests += requests
        stage.runner.answer([completion_saying(request, next(turns)) for request in requests], version=0)
        if ended:
            return ended[0].completion


def said(stage, *texts):
    return [stage.agents.toolbox.tokenizer.encode([text], [True])[0] for text in texts]


def looking(stage, *widths):
    """A script with one call for each list of widths."""
    return said(stage, *(call("look", widths=each) for each in widths), "done")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_episode_has_the_tokens_that_the_processor_gives_for_its_chat(tmp_path, family):
    stage = stage_of(tmp_path, family)
    tokenizer = tokenizer_of(family)
    episode = episode_of(stage, 0, looking(stage, [24, 32], [16]))
    request = stage.requests[-1]
    assert len(request.encoded_images) == 4
    assert episode.images == request.encoded_images[1:]

    collapsed = request.images.collapsed_ids + request.prompt_ids[request.images.length :].tolist()
    text = tokenizer.decode(collapsed, special_tokens=True)
    images = [image.open() for image in request.encoded_images]
    expected = tokenizer.processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]
    assert request.prompt_ids.tolist() == list(expected)
    assert not episode.mask[episode.token_ids == tokenizer.image_id].any()
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == ["seen", "seen"]


@pytest.mark.parametrize("ranks", slow_except(["one rank", "Ulysses"], "Ulysses"))
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_stock_transformers(pool, tmp_path, family, ranks):
    stage = stage_of(tmp_path, family)
    scripts = [(0, [[24, 32], [16]]), (0, []), (0, [[32]]), (1, []), (1, [[24]])]
    samples = []
    for row, widths in scripts:
        episode = episode_of(stage, row, looking(stage, *widths))
        samples.append(Sample(stage.prompts[row], row, episode, None, Outcome(1.0)))
    batch = batch_of(samples)
    torch.manual_seed(0)
    advantages = batch.spread(torch.randn(len(batch)))
    batch = whole(batch.with_tokens(advantages=advantages, ref_log_probs=torch.full([batch.num_tokens], -5.5)))

    model = tiny_vlm(family)
    actor = start_actor(pool(2), model, sequence_parallel=2) if ranks == "Ulysses" else start_actor(pool(1), model)
    assert_plain(actor, model, batch, tolerance=2e-5)


def test_a_group_shares_no_added_image_in_its_prompt(tmp_path):
    stage = stage_of(tmp_path)
    episode = episode_of(stage, 1, looking(stage, [24]))
    last_turn = len(episode.token_ids) - 2
    as_one_prompt = replace(
        episode,
        prompt_ids=np.concatenate([episode.prompt_ids, episode.token_ids[:last_turn]]),
        token_ids=episode.token_ids[last_turn:],
        mask=episode.mask[last_turn:],
        log_probs=None,
    )
    batch = batch_of([Sample(stage.prompts[1], 0, as_one_prompt, None, Outcome(1.0))] * 2)
    assert tokenizer_of("qwen2_5_vl").image_id not in batch.prompt_ids
    assert batch.select([1]).reply_pictures == (episode.images,)


def test_a_reply_that_exhausts_the_budget_is_dropped_whole(tmp_path):
    stage = stage_of(tmp_path)
    script = looking(stage, [32])
    episode = episode_of(stage, 1, script, budget=len(script[0]) + 10)
    assert episode.mask.all()
    assert episode.images == ()
    assert episode.finish_reason == "length"


def test_no_image_follows_a_sampled_placeholder(tmp_path):
    stage = stage_of(tmp_path)
    first, last = looking(stage, [24])
    episode = episode_of(stage, 0, [[tokenizer_of("qwen2_5_vl").image_id, *first], last])
    assert episode.mask.all()
    assert episode.images == ()


def test_a_loops_ids_must_fit_its_images():
    tokenizer = tokenizer_of("qwen2_5_vl")
    with pytest.raises(InputError, match="lack the tokens that the processor gives"):
        EpisodeImages(tokenizer, None).added(np.array([9, tokenizer.image_id, 9]), [png(0)])


def test_a_text_model_refuses_an_image(tmp_path):
    with pytest.raises(InputError, match="the model takes only text"):
        list(Stage(tmp_path, tool=(CAMERA, "look")).episodes([call("look"), "done"]))


def test_a_checkpoint_keeps_the_images_of_a_finished_episode(tmp_path):
    stage = stage_of(tmp_path)
    episode = episode_of(stage, 0, looking(stage, [24, 32]))
    stored = StoredQueue(Position(), [StoredGroup(0, Position(), 0, [Drawn(episode)])], []).to_bytes()
    restored = StoredQueue.from_bytes(stored).groups[0].responses[0].completion
    assert restored.images == episode.images
    assert restored.images_start == episode.images_start


@pytest.mark.parametrize("engine", slow_except(["native", "vllm"], "native"))
def test_the_engines_see_the_images_that_the_trainer_sees(pool, tmp_path, engine):
    changes = {
        "A.model.path": str(tiny_vlm(favoured="calls")),
        "A.rollout": {"name": engine, "n": 2, "calculate_log_probs": True},
        "A.rollout.multi_turn": {"tool_config_path": tool_file(tmp_path, CAMERA, "calc_gsm8k_reward")},
        "data.train_files": write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path)),
        "data.max_prompt_length": 200,
        "data.max_response_length": 60,
    }
    steps = train(pool(2, vllm=int(engine == "vllm")), toy_settings(tmp_path, changes))
    assert min(column(steps, "tools/calc_gsm8k_reward/calls")) > 0
    assert column(steps, "tools/calc_gsm8k_reward/errors") == [0, 0]
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4
