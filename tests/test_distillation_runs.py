"""Whole runs that distil: against a plain loop, on several layouts, and together with other features."""

import pytest

from support import programs
from support.agents import gsm8k_rows, tool_file
from support.batches import relative_error
from support.distillation import (
    LOSS,
    METRICS,
    TEACHERS,
    WatchedRun,
    narrow_teacher,
    one_teacher,
    plain_step,
    settings_of,
    text_teacher_of_a_vlm,
    three_teachers,
)
from support.families import falcon
from support.hybrids import tiny_qwen
from support.marks import slow_except
from support.models import tiny, tiny_caller
from support.runs import column, toy_rows, train
from support.vision import pictured_rows, tiny_vlm
from verl_like.errors import InputError, RunError

LOSSES = {
    "k1": {"loss_mode": "k1", "use_policy_gradient": True, "loss_max_clamp": 1.0},
    "k3": {"loss_mode": "k3"},
    "top k": {"loss_mode": "forward_kl_topk", "topk": 40, "log_prob_min_clamp": -5.8},
    "forward": {"loss_mode": "forward_kl"},
    "reverse": {"loss_mode": "reverse_kl", "loss_max_clamp": 1.0},
}
SMALL_PASSES = {"A.actor.ppo_max_token_len_per_gpu": 24, "distillation.log_prob_max_token_len_per_gpu": 40}
LAYOUTS = {
    "one rank": (1, {}),
    "two ranks": (2, SMALL_PASSES),
    "Ulysses": (2, SMALL_PASSES | {"A.actor.ulysses_sequence_parallel_size": 2}),
    "offloaded": (
        2,
        {
            "A.actor.fsdp_config": {"param_offload": True, "optimizer_offload": True},
            "distillation.fsdp_config": {"param_offload": True, "fsdp_size": 1},
        },
    ),
}
CASES = [f"{loss}, {layout}" for loss in LOSSES for layout in LAYOUTS]


def assert_plain(run):
    metrics, gradients = plain_step(run)
    assert {name: run.metrics[name] for name in metrics} == pytest.approx(metrics, abs=2e-5, rel=1e-4)
    assert relative_error(run.gradients, gradients) < 1e-4


@pytest.mark.parametrize("case", slow_except(CASES, "k1, two ranks", "reverse, Ulysses", "top k, offloaded"))
def test_three_teachers_give_the_plain_loss_and_gradient(pool, tmp_path, case):
    loss, layout = case.split(", ")
    ranks, changes = LAYOUTS[layout]
    changes = changes | three_teachers() | {LOSS: LOSSES[loss], "A.rollout.temperature": 0.7}
    assert_plain(WatchedRun(pool(ranks), settings_of(tmp_path, changes)))


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [1, 2])
def test_a_rank_without_work_joins_the_teachers_collectives(pool, tmp_path, sequence_parallel):
    changes = {
        LOSS: LOSSES["forward"],
        "data.train_batch_size": 1,
        "data.max_response_length": 1,
        "A.rollout.n": 1,
        "A.actor.ulysses_sequence_parallel_size": sequence_parallel,
    }
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path, changes | three_teachers())))


@pytest.mark.parametrize("loss", slow_except(["forward", "k1"], "forward"))
def test_beside_a_reward_the_gradients_add_up(pool, tmp_path, loss):
    """Some responses have an advantage of 0, and must still be taught."""
    reward = tmp_path / "reward.py"
    reward.write_text(
        "def compute_score(solution_str, ground_truth): return ground_truth % 2 * sum(solution_str.encode())"
    )
    rewarded = {"reward.custom_reward_function.path": str(reward)}
    both = {LOSS: LOSSES[loss], f"{LOSS}.use_task_rewards": True, f"{LOSS}.distillation_loss_coef": 0.3}
    usual = WatchedRun(pool(1), settings_of(tmp_path / "usual", rewarded | {"distillation.enabled": False}))
    run = WatchedRun(pool(1), settings_of(tmp_path / "both", rewarded | both | one_teacher()))
    _, distilled = plain_step(run)
    assert 0 < usual.metrics["training/tied_groups_ratio"] < 1
    assert run.metrics["actor/pg_loss"] == pytest.approx(usual.metrics["actor/pg_loss"], abs=1e-6)
    assert (
        relative_error(
            {name: run.gradients[name] - usual.gradients[name] for name in distilled},
            {name: 0.3 * distilled[name] for name in distilled},
        )
        < 1e-3
    )


def test_without_any_reward_the_student_nears_its_teacher(pool, tmp_path, messages):
    changes = {
        f"{TEACHERS}.teacher_model.model_path": narrow_teacher(),
        f"{LOSS}.loss_mode": "reverse_kl",
        "algorithm.adv_estimator": "gae",
        "A.actor.ppo_mini_batch_size": 2,
        "trainer.total_training_steps": 6,
        "trainer.rollout_data_dir": str(tmp_path / "dumps"),
        "trainer.check_models": True,
    }
    steps = train(pool(1), settings_of(tmp_path, changes))
    losses = column(steps, METRICS + "loss")
    assert losses[-1] < 0.9 * losses[0]
    assert column(steps, "critic/score/mean") == [0] * 6
    assert column(steps, "critic/grad_norm") == []
    assert "Teacher: sharded over 1" in messages.text
    assert "not learning" not in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k1", "reverse"])
def test_only_the_models_own_turns_of_an_episode_are_taught(pool, tmp_path, loss):
    tools = {"tool_config_path": tool_file(tmp_path, "verl.tools.gsm8k_tool.Gsm8kTool"), "max_assistant_turns": 3}
    changes = {
        LOSS: LOSSES[loss],
        "A.model.path": str(tiny_caller()),
        f"{TEACHERS}.other": {"model_path": str(tiny_caller("qwen3")), "key": ["source/0", "source/1"]},
        f"{TEACHERS}.itself": {"prompt_key": "hinted", "key": "source/2"},
        "A.rollout.multi_turn": tools,
        "data.max_prompt_length": 400,
        "data.max_response_length": 90,
    }
    run = WatchedRun(pool(2), settings_of(tmp_path, changes, gsm8k_rows(toy_rows(4))))
    assert run.metrics["tools/calc_gsm8k_reward/calls"] > 0
    assert_plain(run)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k3", "forward"])
def test_teachers_see_the_images_also_in_a_privileged_prompt(pool, tmp_path, loss):
    changes = {
        LOSS: LOSSES[loss],
        "A.model.path": str(tiny_vlm()),
        f"{TEACHERS}.other": {"model_path": str(tiny_vlm(seed=1)), "key": ["source/0", "source/1"]},
        f"{TEACHERS}.itself": {"prompt_key": "hinted", "key": "source/2"},
        "A.actor.ulysses_sequence_parallel_size": 2,
        "data.max_prompt_length": 200,
    }
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path, changes, pictured_rows(tmp_path, (1, 0, 2, 1)))))


@pytest.mark.slow
def test_images_in_a_tools_reply_reach_a_teacher_or_stop_the_run(pool, tmp_path):
    changes = {
        LOSS: LOSSES["forward"],
        "A.model.path": str(tiny_vlm(favoured="calls")),
        "A.rollout.multi_turn.tool_config_path": tool_file(tmp_path, "support.camera.Camera", "calc_gsm8k_reward"),
        "data.max_prompt_length": 400,
        "data.max_response_length": 60,
    }
    seeing = {f"{TEACHERS}.teacher_model": {"model_path": str(tiny_vlm(seed=1)), "prompt_key": "hinted"}}
    run = WatchedRun(pool(2), settings_of(tmp_path / "seeing", changes | seeing))
    assert any(sample.completion.images for sample in run.samples)
    assert_plain(run)
    blind = {f"{TEACHERS}.teacher_model.model_path": text_teacher_of_a_vlm()}
    with pytest.raises(RunError, match=r"an episode has an image, but .*teacher_model takes only text"):
        train(pool(2), settings_of(tmp_path / "blind", changes | blind))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k3", "reverse"])
def test_each_sequence_of_an_agents_episode_is_taught(pool, tmp_path, loss):
    changes = {
        LOSS: LOSSES[loss],
        "A.rollout.agent": {"function": f"{programs.__file__}:summarising", "processes": 1},
        "data.max_response_length": 32,
    }
    rows = [row | {"log": str(tmp_path / "sampled.jsonl")} for row in toy_rows(4)]
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path, changes | one_teacher(), rows)))


@pytest.mark.slow
def test_teachers_may_have_experts_or_recurrent_layers(pool, tmp_path):
    changes = {
        LOSS: LOSSES["reverse"],
        f"{TEACHERS}.experts": {"model_path": str(tiny("qwen3_moe")), "key": ["source/0", "source/1"]},
        f"{TEACHERS}.hybrid": {"model_path": str(tiny_qwen("qwen3_next")), "key": "source/2", "prompt_key": "hinted"},
        "distillation.fsdp_config.expert_parallel_size": 2,
    }
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path, changes)))


@pytest.mark.slow
def test_models_that_cannot_be_packed_distil_where_they_can(pool, tmp_path):
    unpacked = {
        "A.model.path": str(falcon()),
        "A.rollout.name": "hf",
        "A.actor.ulysses_sequence_parallel_size": 2,
    }
    exact = unpacked | {LOSS: LOSSES["reverse"]}
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path / "exact", exact | one_teacher())))
    assert_plain(WatchedRun(pool(2), settings_of(tmp_path / "sampled", unpacked | three_teachers())))
    with pytest.raises(InputError, match="reverse_kl needs the teacher's last hidden states"):
        train(pool(2), settings_of(tmp_path / "refused", exact | three_teachers()))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k1", "reverse"])
@pytest.mark.parametrize(
    "feature",
    [
        {"A.model.lora_rank": 4, "A.actor.optim.lr": 1e-2},
        {"A.actor.ppo_mini_batch_size": 1, "A.actor.ppo_epochs": 2},
        {"A.rollout.top_k": 20, "A.rollout.keep_sampling_mask": True},
        {"A.model.path": "experts", "A.actor.router_replay.mode": "R2", "A.actor.ppo_mini_batch_size": 2},
        {
            f"{LOSS}.use_task_rewards": True,
            "reward.custom_reward_function.path": "reward.py",
            "algorithm.adv_estimator": "gae",
            "A.actor.use_kl_loss": True,
        },
    ],
    ids=["LoRA", "mini-batches", "kept ids", "routing replay", "critic and reference"],
)
def test_with_other_features_two_steps_are_the_same_on_one_rank_and_on_two(pool, tmp_path, monkeypatch, loss, feature):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experts").symlink_to(tiny("qwen3_moe"))
    changes = three_teachers() | {LOSS: LOSSES[loss], "trainer.total_training_steps": 2} | feature
    expected, found = (train(pool(ranks), settings_of(tmp_path, changes)) for ranks in (1, 2))
    assert min(column(expected, "actor/grad_norm")) > 0
    for name in ("actor/grad_norm", METRICS + "loss", METRICS + "loss_max"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k1", "reverse"])
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_the_asynchronous_modes_distil(pool, tmp_path, mode, loss):
    changes = {
        LOSS: LOSSES[loss],
        "trainer.v1.trainer_mode": mode,
        "A.rollout.nnodes": int(mode == "separate_async"),
        "trainer.total_training_steps": 3,
    }
    steps = train(pool(1), settings_of(tmp_path, changes | three_teachers(), toy_rows(12)))
    assert len(column(steps, METRICS + "loss")) == 3
    assert min(column(steps, "actor/grad_norm")) > 0
    assert max(column(steps, METRICS + "loss_max")) > 0.5


@pytest.mark.slow
def test_a_resumed_run_goes_on_as_if_it_had_not_stopped(pool, tmp_path):
    changes = three_teachers() | {LOSS: LOSSES["reverse"], "trainer.save_freq": 1}
    longer = changes | {"trainer.total_training_steps": 2}
    expected = train(pool(1), settings_of(tmp_path / "whole", longer))
    train(pool(1), settings_of(tmp_path / "parts", changes))
    found = train(pool(2), settings_of(tmp_path / "parts", longer))
    assert list(found) == [2]
    assert found[2]["actor/grad_norm"] == pytest.approx(expected[2]["actor/grad_norm"], rel=1e-3)
