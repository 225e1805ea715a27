"""Plotting, showing a group, and evaluating."""

import itertools

import pytest

from support.runs import SEPARATE, toy_settings, train, write_rows
from verl_like.commands import evaluate, plot, show
from verl_like.errors import InputError

REWARD = (
    "def compute_score(solution_str, ground_truth): return ground_truth < 3 and sum(solution_str.encode()) % 2 == 0"
)


def test_curves_come_from_files_and_from_console_output(tmp_path):
    (tmp_path / "run").mkdir()
    write_rows(
        tmp_path / "run/metrics.jsonl",
        [{"step": step, "data": {"$a_$": value}} for step, value in [(1, 1), (2, 5), (2, 3), (3, None)]],
    )
    (tmp_path / "log.txt").write_text("noise\r\n(Runner pid=1) step:1 - $a_$:np.float64(0.5) - b:x\r\n")
    assert [plot.read_curves(tmp_path / name)["$a_$"] for name in ("run", "log.txt")] == [{1: 1, 2: 3}, {1: 0.5}]
    plot.main(
        [str(tmp_path / "run"), str(tmp_path / "log.txt"), "--metrics", "$a_$", "--output", str(tmp_path / "a.png")]
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="no run has loss"):
        plot.main([str(tmp_path / "run"), "--metrics", "loss"])


def test_a_group_is_shown_best_first_and_its_text_stays_text(tmp_path, capsys):
    rows = [
        {"input": "easy", "output": "a", "score": 1},
        *({"input": "hard", "output": f"\x1b[2J\nscore {s}", "score": s} for s in (0, 1)),
    ]
    show.main([write_rows(tmp_path / "1.jsonl", rows)])
    shown = capsys.readouterr().out
    assert [line for line in shown.splitlines() if line[:1].strip()] == [
        "Group 1",
        "Ground truth",
        "score 1",
        "score 0",
    ]
    assert "    \\x1b[2J\n" in shown
    with pytest.raises(InputError, match="has 2 groups, from 0 to 1"):
        show.main([str(tmp_path / "1.jsonl"), "--group", "5"])


def test_special_tokens_are_shown_on_request(tmp_path, capsys):
    row = {"input": "2+2?", "output": "4", "score": 1}
    raw = {"raw_input": "<|user|>2+2?", "raw_output": "4</s>"}
    show.main([write_rows(tmp_path / "1.jsonl", [row | raw]), "--special-tokens"])
    assert {"    <|user|>2+2?", "    4</s>"} <= set(capsys.readouterr().out.splitlines())
    with pytest.raises(InputError, match="was written without them"):
        show.main([write_rows(tmp_path / "2.jsonl", [row]), "--special-tokens"])


def test_pass_at_k_is_the_share_of_all_subsets():
    subsets = list(itertools.combinations([1, 1, 0, 0, 0, 0], 3))
    assert evaluate.pass_at(3, 6, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_the_checkpoint_of_separate_pools_is_evaluated_on_one(pool, tmp_path, capsys):
    train(pool(1), toy_settings(tmp_path, SEPARATE | {"trainer.save_freq": 2}, REWARD))
    capsys.readouterr()
    assert evaluate.main([str(tmp_path / "run/global_step_2"), "--samples=2"], pool(1)) == 0
    assert capsys.readouterr().out.startswith("toy: 7 prompts, 2 responses each")


def test_a_checkpoint_evaluates_like_its_export_without_an_optimizer(pool, tmp_path, capsys, messages):
    changes = {
        "trainer.save_freq": 2,
        "A.actor.optim.lr": 0.01,
        "A.actor.checkpoint.save_contents": ["model", "hf_model"],
        "algorithm.adv_estimator": "gae",
    }
    train(pool(2), toy_settings(tmp_path, changes, REWARD))
    messages.clear()
    checkpoint, reports = tmp_path / "run/global_step_2", []
    given = [
        f"data.val_files={tmp_path}/val.jsonl",
        f"custom_reward_function.path={tmp_path}/reward.py",
        "data.max_response_length=8",
    ]
    greedy = ["actor_rollout_ref.rollout.val_kwargs.temperature=0", "actor_rollout_ref.actor.fsdp_config.dtype=float32"]
    for index, arguments in enumerate(([checkpoint], [checkpoint / "actor/huggingface", *given])):
        assert (
            evaluate.main(
                [*map(str, arguments), *greedy, f"trainer.validation_data_dir={tmp_path}/{index}", "--samples=1"],
                pool(1),
            )
            == 0
        )
        reports.append([row["output"] for row in evaluate.read_dump(next((tmp_path / str(index)).iterdir()))])
    assert reports[0] == reports[1]
    assert ("micro-batches" in messages.text, "Critic" in messages.text) == (False, False)

    capsys.readouterr()
    evaluate.main([str(checkpoint), "--samples=12"], pool(1))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "toy: 7 prompts, 12 responses each"
    assert [line.split(":")[0].strip() for line in lines[1:]] == [f"pass@{k}" for k in (1, 2, 4, 8, 12)]
    assert lines[-1].startswith("  pass@12: 0.4286 (95%: 0.1")
