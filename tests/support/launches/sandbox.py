"""Code rows, a server on the loopback in place of the launch's, and a model that writes blocks of code."""

from support.models import tiny_coder
from support.rewards import Fusion, serving
from support.runs import column, read_rows, write_rows


def changes(config, folder, cleanups):
    tests = '{"inputs": ["", ""], "outputs": ["1", "2"]}'
    rows = [
        row | {"data_source": "taco", "reward_model": {"ground_truth": tests}}
        for row in read_rows(folder / "rows.jsonl")
    ]
    write_rows(folder / "rows.jsonl", rows)
    return [
        f"reward.sandbox_fusion.url={cleanups.enter_context(serving(Fusion()))}/run_code",
        "reward.custom_reward_function.path=null",
        f"actor_rollout_ref.model.path={tiny_coder()}",
        f"critic.model.path={tiny_coder()}",
    ]


def check(steps):
    assert max(column(steps, "critic/score/max")) == 0.5
    assert column(steps, "reward/outage_count") == [0, 0]
