"""The blocks of docs/tutorial.md, in their order, with a tiny model on shared ranks."""

import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

from support.models import tiny
from support.runs import ROOT, train
from verl_like.commands import evaluate
from verl_like.commands.cli import parse_settings
from verl_like.models.plain import plain_model


def run_line(line, ranks, monkeypatch):
    python, *arguments = shlex.split(line)
    assert python == "python"
    if arguments[0] != "-m":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    elif arguments[1] == "trainer.main_ppo":
        # A random model earns no reward. Weight decay shows that the export is of the trained weights.
        changes = ["data.max_prompt_length=256", "actor_rollout_ref.actor.optim.weight_decay=10"]
        train(ranks, parse_settings([*arguments[2:], *changes]))
    elif arguments[1] == "trainer.evaluate":
        assert evaluate.main(arguments[2:], ranks) == 0
    else:
        assert pkgutil.resolve_name(f"{arguments[1]}:main")(arguments[2:]) == 0


def test_the_tutorial_ends_with_an_exported_model(pool, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/tutorial.md").read_text()
    page = re.sub(r"(?<!\d)(24|12)\b", lambda steps: str(int(steps[1]) // 12), page)  # two steps are enough
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny()))
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            for line in block.splitlines():
                run_line(line, pool(1), monkeypatch)
        else:
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)

    score = runpy.run_path("reward.py")["compute_score"]
    responses = ("Positive.", "It is positive", "positive or negative", "Negative")
    assert [score(response, "positive")["score"] for response in responses] == [1, 0.5, 0, 0]
    assert "reviews: 16 prompts, 4 responses each" in capsys.readouterr().out
    assert Path("curves.png").stat().st_size > 0
    assert plain_model(Path("reviews-model")).lm_head.weight.norm() < plain_model(tiny()).lm_head.weight.norm()
