"""A cap on concurrent calls holds over all engines, and for as long as a call really runs."""

import asyncio
import itertools
import json
import threading

import pytest
from torch.distributed import HashStore

from support.agents import gsm8k_rows, tool_file
from support.models import tiny, tiny_caller
from support.runs import column, toy_rows, toy_settings, train, write_rows
from verl_like.agents.limits import CallLimits
from verl_like.agents.registry import Agents
from verl_like.agents.shared_cap import SharedCap
from verl_like.agents.toolbox import INTERACTION_METHODS
from verl_like.config.agents import MultiTurnConfig
from verl_like.config.load import load_part
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError, RunError

CALLS_EACH = 3


def most_at_once(all_limits):
    """Each of the limits is used from a thread and a loop of its own, as beside an engine."""
    changes = []
    results = []

    async def work():
        changes.append(1)
        await asyncio.sleep(0.1)
        changes.append(-1)

    async def engine(limits):
        results.extend(await asyncio.gather(*(limits.run(work) for _ in range(CALLS_EACH))))

    threads = [threading.Thread(target=asyncio.run, args=[engine(limits)], daemon=True) for limits in all_limits]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert [result.call.result for result in results] == ["ok"] * CALLS_EACH * len(all_limits)
    return max(itertools.accumulate(changes))


async def nothing():
    return "done"


@pytest.mark.parametrize(("cap", "engines"), [(1, 2), (2, 3), (4, 3)])
def test_the_engines_together_reach_the_cap_and_never_pass_it(cap, engines):
    store = HashStore()
    all_limits = [CallLimits("search", {"max_concurrency": cap}, MultiTurnConfig(), store) for _ in range(engines)]
    assert most_at_once(all_limits) == cap


def test_the_methods_of_a_simulated_user_share_one_cap(tmp_path):
    user = {"name": "user", "class_name": "verl.interactions.base.BaseInteraction", "config": {"max_concurrency": 2}}
    (tmp_path / "users.yaml").write_text(json.dumps({"interaction": [user]}))
    config = load_part({"actor_rollout_ref.rollout.multi_turn.interaction_config_path": str(tmp_path / "users.yaml")})
    agents = Agents(config, Tokenizer(tiny()))
    assert most_at_once([agents.toolbox.limits[method, "user"] for method in INTERACTION_METHODS]) == 2


@pytest.mark.parametrize("in_executor", [False, True])
def test_a_call_that_timed_out_holds_its_place_until_it_ends(in_executor):
    limits = CallLimits("search", {"max_concurrency": 1, "timeout": 0.3}, MultiTurnConfig(), HashStore())
    unblocked = threading.Event()

    async def blocks():
        if in_executor:
            await asyncio.to_thread(unblocked.wait, 60)
        else:
            unblocked.wait(60)

    async def scenario():
        assert (await limits.run(blocks)).error == "no answer within 0.3 s"
        assert (await limits.run(nothing)).error == "all 1 place(s) are held by calls that timed out and still run"
        unblocked.set()
        async with asyncio.timeout(20):
            while (await limits.run(nothing)).returned != "done":
                await asyncio.sleep(0.2)

    asyncio.run(scenario())


def test_a_tool_whose_places_all_hang_stops_the_run():
    config = MultiTurnConfig(max_consecutive_failures=5)
    limits = CallLimits("search", {"max_concurrency": 2, "timeout": 0.2}, config, HashStore())
    unblocked = threading.Event()

    async def blocks():
        unblocked.wait(60)

    async def scenario():
        await asyncio.gather(*(limits.run(blocks) for _ in range(5)))

    with pytest.raises(RunError, match=r"search has failed 5 times in a row.*held by calls that timed out"):
        asyncio.run(scenario())
    unblocked.set()


@pytest.mark.parametrize("shared_loop", [False, True])
def test_cancelled_calls_give_their_places_back(shared_loop):
    limits = CallLimits("search", {"max_concurrency": 2, "shared_loop": shared_loop}, MultiTurnConfig(), HashStore())

    async def scenario():
        calls = [asyncio.create_task(limits.run(lambda: asyncio.sleep(60))) for _ in range(5)]
        await asyncio.sleep(0.05)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        both = threading.Barrier(2, timeout=20)
        return await asyncio.gather(*(limits.run(lambda: asyncio.to_thread(both.wait)) for _ in range(2)))

    assert [result.call.result for result in asyncio.run(scenario())] == ["ok", "ok"]


def test_an_engine_that_restarts_gives_back_its_own_places_and_no_others():
    store = HashStore()

    async def take(holder, tries):
        cap = SharedCap(store, "search", 3, patience=0.05, holder=holder)
        return [await cap.acquire() for _ in range(tries)]

    assert asyncio.run(take("engine 0", 1)) == [True]
    for _ in range(2):
        assert asyncio.run(take("engine 1", 3)) == [True, True, False]


@pytest.mark.parametrize("cap", [-1, "many"])
def test_a_cap_that_admits_no_call_is_refused(cap):
    with pytest.raises(InputError, match=r"search: config\.max_concurrency must be a number of at least 1"):
        CallLimits("search", {"max_concurrency": cap}, MultiTurnConfig(), HashStore())


def test_two_ranks_share_a_cap_of_one(pool, tmp_path):
    log = tmp_path / "calls.txt"
    tools = tool_file(tmp_path, "support.agents.TimedTool", log=str(log), max_concurrency=1)
    changes = {
        "A.model.path": str(tiny_caller()),
        "A.rollout.multi_turn": {"tool_config_path": tools, "max_assistant_turns": 2},
        "data.train_files": write_rows(tmp_path / "rows.jsonl", gsm8k_rows(toy_rows(8))),
        "data.max_prompt_length": 400,
        "data.max_response_length": 90,
        "trainer.total_training_steps": 1,
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    events = [line.split() for line in log.read_text().splitlines()]
    assert {rank for rank, _ in events} == {"0", "1"}
    assert max(itertools.accumulate(int(change) for _, change in events)) == 1
    assert column(steps, "tools/calc_gsm8k_reward/timeouts") == [0]
