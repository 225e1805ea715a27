"""Whole runs with an agent that is written for the `openai` package, and with an environment."""

import pytest
import torch
from test_async_runs import (
    KEEPING_MODELS,
    MODES,
    UNEVEN,
    assert_log_probs_are_those_of_their_versions,
    train_and_keep_samples,
)

import verl_like
from support import programs
from support.hybrids import tiny_qwen
from support.marks import slow_except
from support.models import TEMPLATE, tiny
from support.python_calls import shared_workers  # noqa: F401
from support.runs import column, read_rows, saved_tensors, toy_rows, toy_settings, train, write_rows
from support.vision import pictured_rows, tiny_vlm
from verl_like.algorithms.episodes import by_episode
from verl_like.errors import RunError
from verl_like.sampling.batches import batch_of

FILE = programs.__file__


def with_agent(folder, changes=None, rows=None):
    folder.mkdir(exist_ok=True)
    rows = [row | {"log": str(folder / "sampled.jsonl")} for row in rows or toy_rows(8)]
    settings = {
        "A.rollout.agent.function": f"{FILE}:summarising",
        "A.rollout.agent.processes": 1,
        "A.rollout.calculate_log_probs": True,
        "data.train_files": write_rows(folder / "rows.jsonl", rows),
        "data.max_response_length": 32,
        "reward.custom_reward_function.path": None,
    }
    return toy_settings(folder, settings | (changes or {}))


def trained_ids(samples):
    """Of each episode."""
    batch = by_episode(batch_of(samples))
    rows = zip(batch.split(batch.response_ids), batch.split(batch.mask), strict=True)
    return [ids[mask].tolist() for ids, mask in rows]


def test_an_agent_that_rewrites_its_history_trains_alike_on_one_and_two_ranks(pool, tmp_path, messages):
    runs = []
    for ranks in (1, 2):
        folder = tmp_path / str(ranks)
        changes = {"trainer.save_freq": 2, "trainer.rollout_data_dir": str(folder), "A.rollout.n": 3}
        changes["A.actor.loss_agg_mode"] = "seq-mean-token-mean"
        steps, samples = train_and_keep_samples(pool(ranks), with_agent(folder, changes))
        assert sorted(trained_ids(samples[1]) + trained_ids(samples[2])) == sorted(read_rows(folder / "sampled.jsonl"))
        assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-5
        runs.append((steps, saved_tensors(folder / "run/global_step_2/actor")))

    (one, expected), (two, found) = runs
    assert column(two, "actor/grad_norm") == pytest.approx(column(one, "actor/grad_norm"), rel=1e-4)
    assert min(column(one, "actor/grad_norm")) > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)  # a tenth of what two updates can move
    assert (one[1]["num_sequences/mean"], one[1]["num_turns/mean"], one[1]["tools/agent/calls"]) == (2, 8, 12)
    assert one[1]["reward/has_torch/mean"] == 0
    dump = read_rows(tmp_path / "1/1.jsonl")
    assert [len(row["earlier_sequences"]) for row in dump] == [1] * 12
    assert sum(row["advantage"] for row in dump[:3]) == pytest.approx(0, abs=1e-5)
    assert sum("asks for `temperature`" in message for message in messages.messages) == 2


@pytest.mark.parametrize("family", slow_except(["llama", "qwen3_5"], "llama"))
def test_an_episodes_sequences_need_not_share_their_first_token(pool, tmp_path, family):
    """As with Phi-3's template, whose first token is the role's."""
    template = TEMPLATE.replace("{{ bos_token }}", "").replace("<|{{ m.role }}|>", "{{ m.role }}:")
    model = tiny(family) if family == "llama" else tiny_qwen(family)
    norms = []
    for ranks in (1, 2):
        changes = {
            "A.model.path": str(model),
            "A.model.custom_chat_template": template,
            "A.actor.ulysses_sequence_parallel_size": ranks,
        }
        steps, samples = train_and_keep_samples(pool(ranks), with_agent(tmp_path / str(ranks), changes))
        assert not batch_of(samples[1]).prompt_lengths.any()
        assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-5
        norms.append(column(steps, "actor/grad_norm"))
    assert min(norms[0]) > 0
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)


@pytest.mark.parametrize("mode", slow_except(MODES, "colocated"))
def test_an_agent_goes_on_across_updates_in_the_asynchronous_modes(pool, tmp_path, mode):
    changes = MODES[mode] | UNEVEN | KEEPING_MODELS | {"A.actor.optim.lr": 1e-2, "data.max_response_length": 32}
    settings = with_agent(tmp_path, changes)
    steps, by_step = train_and_keep_samples(pool(1), settings)
    samples = [sample for of_step in by_step.values() for sample in of_step]
    sampled = read_rows(tmp_path / "sampled.jsonl")
    assert len(samples) == 16
    assert all(ids in sampled for ids in trained_ids(samples))
    assert max(column(steps, "training/off_policy/trajectory_staleness_worst/max")) > 0
    assert_log_probs_are_those_of_their_versions(settings, tmp_path, samples)


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["vision", "vllm", "lora, ulysses and a critic"])
def test_features_combine_with_an_agent(pool, tmp_path, feature):
    changes = {
        "vision": {"A.model.path": str(tiny_vlm()), "data.max_prompt_length": 200},
        "vllm": {"A.rollout.name": "vllm"},
        "lora, ulysses and a critic": {
            "A.model.lora_rank": 4,
            "A.actor.ulysses_sequence_parallel_size": 2,
            "algorithm": {"adv_estimator": "gae", "use_kl_in_reward": True},
        },
    }[feature]
    rows = pictured_rows(tmp_path) if feature == "vision" else None
    ranks = pool(1, vllm=1) if feature == "vllm" else pool(2)
    steps, samples = train_and_keep_samples(ranks, with_agent(tmp_path, changes, rows))
    assert min(column(steps, "actor/grad_norm")) > 0
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4
    assert column(steps, "tools/agent/errors") == [0, 0]
    if feature == "vision":
        assert any(sample.completion.earlier[0].images for sample in samples[1])


@pytest.mark.slow
def test_a_run_whose_agent_always_raises_shows_why_and_fails(pool, tmp_path):
    rows = [row | {"extra_info": {"do": "raise"}} for row in toy_rows(8)]
    changes = {"A.rollout.agent.function": f"{FILE}:as_the_row_says", "trainer.total_training_steps": 1}
    with pytest.raises(RunError, match=r"(?s)nothing to train on.*agent failed.*no such page"):
        train(pool(1), with_agent(tmp_path, changes, rows))


TOY = {"train_batch_size": 2, "n": 2, "max_response_length": 40, "total_training_steps": 1, "device": "cpu"}
TOY["actor_rollout_ref"] = {"rollout": {"name": "native", "agent": {"max_tokens_per_call": 4, "processes": 1}}}


@pytest.mark.slow
@pytest.mark.usefixtures("shared_workers")
def test_python_takes_an_environment_whose_turn_rewards_reach_the_critic():
    rows = toy_rows(4)
    result = verl_like.train(tiny(), rows, val_data=rows, environment=programs.Letters, gamma=0.0, **TOY)
    step = result.metrics[1]
    assert (step["num_turns/mean"], step["num_sequences/max"]) == (6, 1)
    assert step["critic/rewards/mean"] == pytest.approx(step["critic/score/mean"])
    assert 0 < step["critic/returns/max"] < step["critic/score/max"]
    assert "val-core/toy/reward/mean@1" in step


@pytest.mark.slow
@pytest.mark.usefixtures("shared_workers")
def test_python_takes_a_closure_as_its_agent_and_a_reward_function_can_score_it():
    question = "Which?"

    def agent(client, row):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}])

    def reward(solution_str, prompt_str):
        return float(question in prompt_str)

    result = verl_like.train(tiny(), toy_rows(4), reward, agent=agent, adv_estimator="grpo", **TOY)
    assert result.metrics[1]["critic/score/min"] == 1
    evaluation = verl_like.evaluate(tiny(), toy_rows(2), reward, agent=agent, samples=2, **TOY)
    assert [response["score"] for response in evaluation.responses] == [1] * 4
