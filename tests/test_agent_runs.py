"""Whole runs with tools and users' own loops."""

import random
import statistics

import pytest
import transformers

from support.agents import game_file, gsm8k_rows, tool_file
from support.models import new_folder, tiny, tiny_caller, write_tokenizer
from support.runs import column, fine_tune, read_rows, toy_rows, toy_settings, train, write_rows
from verl_like.errors import RunError

REWARD = """
def compute_score(solution_str, extra_info):
    seen = {"reply": "The reward for" in solution_str, "own_reply": "The reward for" in extra_info["model_text"]}
    return {"score": len(extra_info["tool_rewards"]) + len(extra_info["model_text"]) / 100} | seen
"""
GSM8K_TOOL = "verl.tools.gsm8k_tool.Gsm8kTool"


def with_tool(folder, changes=None):
    settings = {
        "A.model.path": str(tiny_caller()),
        "A.rollout.multi_turn": {"tool_config_path": tool_file(folder, GSM8K_TOOL), "max_assistant_turns": 3},
        "data": {"train_files": write_rows(folder / "rows.jsonl", gsm8k_rows(toy_rows(8)))},
        "data.max_prompt_length": 400,
        "data.max_response_length": 90,
    }
    return toy_settings(folder, settings | (changes or {}), REWARD)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_with_tools_is_the_same_on_any_number_of_ranks(pool, tmp_path, ranks):
    expected, found = (train(pool(count), with_tool(tmp_path)) for count in (1, ranks))
    assert min(column(expected, "tools/calc_gsm8k_reward/calls")) > 4
    assert expected[1]["num_turns/max"] == 6
    for name in ("actor/grad_norm", "tools/calc_gsm8k_reward/calls", "critic/score/mean"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=1e-3)
    assert max(column(found, "training/rollout_probs_diff_max")) < 1e-4
    assert found[1]["reward/reply/mean"] > 0 == found[1]["reward/own_reply/mean"]


@pytest.mark.slow
def test_observations_can_be_kept_from_the_scorer_and_aborted_episodes_are_not_trained(pool, tmp_path):
    changes = {"reward.score_observations": False, "A.rollout.over_sample_rate": 0.25, "algorithm.adv_estimator": "gae"}
    steps = train(pool(2), with_tool(tmp_path, changes))
    assert column(steps, "reward/reply/mean") == [0, 0]
    assert column(steps, "response/aborted_ratio") == [0.25, 0.25]
    assert min(column(steps, "actor/grad_norm")) > 0


def test_a_stop_string_ends_a_turn_and_the_log_probs_of_later_turns_still_agree(pool, tmp_path):
    changes = {"A.rollout.stop": ["</tool_call>"], "A.rollout.calculate_log_probs": True}
    (step,) = train(pool(1), with_tool(tmp_path, changes | {"trainer.total_training_steps": 1})).values()
    assert step["tools/calc_gsm8k_reward/calls"] > 4
    assert step["tools/dropped_calls"] <= 16  # no turn has a second call, so only last turns drop one
    assert step["training/rollout_probs_diff_max"] < 1e-4


def test_a_run_whose_environment_always_raises_shows_why_and_fails(pool, tmp_path, messages):
    changes = {
        "A.model.path": str(tiny_caller()),
        "A.rollout.multi_turn.interaction_config_path": game_file(tmp_path, broken=True),
        "A.rollout.n": 2,
        "data.max_response_length": 90,
        "trainer.total_training_steps": 1,
    }
    with pytest.raises(RunError, match=r"(?s)nothing to train on.*interaction_game failed.*no such move"):
        train(pool(1), toy_settings(tmp_path, changes))
    assert sum("interaction_game failed on" in message for message in messages.messages) == 1


def test_a_users_own_loop_with_its_own_prompts_scores_and_empty_episodes(pool, tmp_path):
    (tmp_path / "loops.yaml").write_text("- name: twice\n  _target_: support.agents.Twice\n")
    changes = {
        "A.rollout.agent": {"agent_loop_config_path": str(tmp_path / "loops.yaml"), "default_agent_loop": "twice"},
        "A.rollout.calculate_log_probs": True,
        "reward.custom_reward_function.path": None,
        "+reward_scale": 100,
        "trainer.rollout_data_dir": str(tmp_path),
    }
    one, two = (train(pool(ranks), toy_settings(tmp_path, changes)) for ranks in (1, 2))
    assert column(two, "actor/grad_norm") == pytest.approx(column(one, "actor/grad_norm"), rel=1e-3)
    assert max(column(two, "training/rollout_probs_diff_max")) < 1e-5
    for row in read_rows(tmp_path / "1.jsonl") + read_rows(tmp_path / "2.jsonl"):
        assert (row["score"] is None) == (row["gts"] % 4 == 0)


@pytest.mark.slow
def test_after_a_supervised_start_the_policy_learns_to_ask_a_tool(pool, tmp_path):
    """Only the tool knows a row's digit. The teacher asks it in a third of the chats, and otherwise guesses."""

    asking, folder, draw = '<tool_call>{"name": "probe"}</tool_call>', new_folder("asker"), random.Random(0)
    transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")).save_pretrained(folder)
    write_tokenizer(folder, added=[asking])
    question, schema = {"role": "user", "content": "Which?"}, [{"type": "function", "function": {"name": "probe"}}]

    def chat():
        digit = str(draw.randrange(10))
        asked = [{"role": "assistant", "content": asking}, {"role": "tool", "content": f"it is {digit}"}]
        return {
            "messages": [question, *asked * (draw.random() < 1 / 3), {"role": "assistant", "content": digit}],
            "tools": schema,
        }

    chats = write_rows(tmp_path / "chats.jsonl", [chat() for _ in range(12800)])
    supervised = {
        "model.path": str(folder),
        "data": {"train_files": chats, "train_batch_size": 32},
        "optim": {"lr": 1.5e-3, "lr_scheduler": "cosine"},
    }
    fine_tune(
        pool(1),
        supervised
        | {"engine.dtype": "float32", "trainer": {"total_epochs": 1, "default_local_dir": str(tmp_path / "sft")}},
    )

    digits = [draw.randrange(10) for _ in range(400)]
    rows = [
        {"prompt": [question], "answer": d, "extra_info": {"tools_kwargs": {"probe": {"create_kwargs": {"secret": d}}}}}
        for d in digits
    ]
    changes = {
        "A.model.path": str(tmp_path / "sft"),
        "A.actor.optim.lr": 3e-4,
        "A.rollout": {
            "n": 8,
            "multi_turn": {
                "tool_config_path": tool_file(tmp_path, "support.agents.OldTool", "probe", max_concurrency=1)
            },
        },
        "data": {
            "train_files": write_rows(tmp_path / "rows.jsonl", rows),
            "train_batch_size": 8,
            "max_prompt_length": 100,
            "max_response_length": 24,
        },
        "trainer.total_training_steps": 30,
    }
    reward = "def compute_score(ground_truth, extra_info): return extra_info['model_text'][-1:] == str(ground_truth)"
    steps = train(pool(1), toy_settings(tmp_path, changes, reward))
    scores, calls = column(steps, "critic/score/mean"), column(steps, "tool_call_counts/mean")
    print(f"score {scores[0]:.2f} to {scores[-1]:.2f}, calls {calls[0]:.2f} to {calls[-1]:.2f}")
    assert (scores[0] < 0.5, calls[0] < 0.5) == (True, True)
    assert statistics.mean(scores[-3:]) > 0.9
