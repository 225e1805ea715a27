"""Episodes against a scripted engine: tokens, bad calls, slow tools and simulated users."""

import numpy as np
import pytest

from support.agents import call, gsm8k_rows
from support.episodes import Stage, encoded, text_of
from support.runs import ROOT, toy_rows
from support.waiting import wait_until
from verl_like.agents.calculator import calculator
from verl_like.agents.guard import BadCall
from verl_like.errors import InputError, RunError


def test_sampled_ids_are_kept_and_the_templates_glue_is_masked(tmp_path):
    stage, split = Stage(tmp_path), encoded("to") + encoded("day")
    assert len(encoded("today")) == 1
    (episode,) = stage.episodes([split + encoded(call("probe")), "done"])
    assert episode.token_ids[:2].tolist() == split
    assert text_of(episode, True) == f"today{call('probe')}</s>done</s>"
    assert text_of(episode, False) == "\n<|tool|>ok</s>\n<|assistant|>"
    assert np.array_equal(np.isnan(episode.log_probs), ~episode.mask)
    first, second = stage.requests
    assert second.prompt_ids.tolist() == first.prompt_ids.tolist() + episode.token_ids[:-5].tolist()
    assert first.seed != second.seed
    assert (episode.num_turns, episode.extra_fields["tool_rewards"], episode.finish_reason) == (4, [0.5], "stop")


def test_a_bad_call_comes_back_as_a_masked_error_and_ends_nothing(tmp_path):
    stage = Stage(tmp_path, own={"timeout": 2})
    turns = {
        "<tool_call>{broken</tool_call>": "Error: a call must be a JSON object",
        '<tool_call>{"name": "probe", "arguments": [1]}</tool_call>': "Error: a call must be a JSON object",
        call("other"): "Error: there is no tool 'other'; there are probe",
        call("probe", fail=True): "Error: ConnectionError: down",
        call("probe", sleep=50): "Error: no answer within 2 s",
    }
    episodes = sorted(stage.episodes(*([turn, "done"] for turn in turns)), key=lambda episode: episode.id)
    for episode, reply in zip(episodes, turns.values(), strict=True):
        assert reply in text_of(episode, False)
        assert text_of(episode).endswith("done</s>")
    assert [episode.calls[0].result for episode in episodes] == ["mistake"] * 3 + ["error", "timeout"]
    probe = stage.agents.toolbox.tools["probe"]
    wait_until(lambda: not probe.live, seconds=20)  # also the one that was cancelled is released


def test_the_budget_ends_only_its_own_episode(tmp_path):
    scripts = [call("probe", say="x" * 90)], [call("probe"), "y" * 200], [call("probe"), "z"]
    episodes = sorted(Stage(tmp_path).episodes(*scripts, budget=200), key=lambda episode: episode.id)
    assert [episode.finish_reason for episode in episodes] == ["length", "length", "stop"]
    assert (episodes[0].mask.all(), len(episodes[1].token_ids)) == (True, 200)
    assert all(len(each.token_ids) == len(each.mask) == len(each.log_probs) for each in episodes)


def test_a_tool_that_blocks_holds_up_only_its_own_episode(tmp_path):
    stage = Stage(tmp_path)
    episodes = stage.episodes([call("probe", block=True), "a"], [call("probe"), call("probe"), "b"])
    assert next(episodes).id == 1
    stage.agents.toolbox.tools["probe"].unblocked.set()
    assert next(episodes).calls[0].result == "ok"


@pytest.mark.parametrize("shared_loop", [False, True])
def test_calls_are_capped_and_queueing_is_no_timeout(tmp_path, shared_loop):
    stage = Stage(tmp_path, own={"max_concurrency": 2, "timeout": 2, "shared_loop": shared_loop})
    episodes = list(stage.episodes(*[[call("probe", sleep=0.6), "a"]] * 8))
    assert ({episode.calls[0].result for episode in episodes}, stage.agents.toolbox.tools["probe"].most) == ({"ok"}, 2)


def test_a_lasting_outage_stops_the_run_and_the_models_mistakes_do_not(tmp_path):
    assert len(list(Stage(tmp_path, max_consecutive_failures=3).episodes([call("other")] * 5 + ["a"]))) == 1
    with pytest.raises(RunError, match=r"probe has failed 3 times in a row.*ConnectionError: down"):
        list(Stage(tmp_path, max_consecutive_failures=3).episodes([call("probe", fail=True)] * 5))


@pytest.mark.parametrize(
    ("settings", "replies"),
    [
        ({"max_assistant_turns": 2}, ["abcdef"]),
        ({"max_user_turns": 2}, ["abcdef"] * 2),
        ({"max_user_turns": 1, "max_parallel_calls": 2}, ["abcdef", "ok"]),
        ({"max_user_turns": 1, "max_tool_response_length": 4}, ["ab...(truncated)...ef"]),
        (
            {"max_user_turns": 1, "max_tool_response_length": 4, "tool_response_truncate_side": "left"},
            ["(truncated)...cdef"],
        ),
    ],
)
def test_limits(tmp_path, settings, replies):
    (episode,) = Stage(tmp_path, **settings).episodes([call("probe", say="abcdef") + call("probe")] * 3)
    assert [part.partition("</s>")[0] for part in text_of(episode, False).split("<|tool|>")[1:]] == replies


def test_tools_of_both_eras_get_the_rows_values(tmp_path):
    rows = [toy_rows(1)[0] | {"extra_info": {"tools_kwargs": {"probe": {"create_kwargs": {"secret": 7}}}}}]
    new, old = Stage(tmp_path, rows), Stage(tmp_path, rows, ("support.agents.OldTool", "probe"))
    list(new.episodes([call("probe"), "a"]))
    assert new.agents.toolbox.tools["probe"].given == {"create_kwargs": {"secret": 7}}
    assert "it is 7" in text_of(*old.episodes([call("probe"), "a"]))


def test_the_shipped_tools(tmp_path):
    stage = Stage(
        tmp_path,
        gsm8k_rows(toy_rows(1)),
        ("verl.tools.gsm8k_tool.Gsm8kTool",),
        data={"max_prompt_length": 900},
        function_tool_path="pkg://verl_like.agents.calculator",
    )
    turns = [
        call("calculator", expression="(1 + 2) * 1.5"),
        call("calculator", x=1),
        call("calc_gsm8k_reward", answer="4"),
        call("calc_gsm8k_reward", answer="3"),
        "#### 3",
    ]
    (episode,) = stage.episodes(turns)
    for reply in ("|>4.5<", "'expression' is missing", "for 4 is 0.0", "for 3 is 1.0"):
        assert reply in text_of(episode, False)
    assert episode.extra_fields["tool_rewards"] == [0, 0, -0.05, 0]


@pytest.mark.parametrize(
    "expression", ["__import__('os')", "9**9**9", "1/0", "(-1)**0.5", "1 +", "'a' * 3", "(" * 400, "1+" * 400 + "1"]
)
def test_the_calculator_refuses_all_but_arithmetic(expression):
    with pytest.raises(BadCall):
        calculator(expression)


def test_a_simulated_user_speaks_until_the_answer_is_right(tmp_path):
    stage = Stage(
        tmp_path, gsm8k_rows(toy_rows(1)), None, interaction_config_path=str(ROOT / "examples/agents/gsm8k_user.yaml")
    )
    (episode,) = stage.episodes(["#### 4", "#### 3", "never said"])
    assert text_of(episode, True) == "#### 4</s>#### 3</s>"
    assert text_of(episode, False).startswith("\n<|user|>That is not right.")
    assert episode.extra_fields["turn_scores"] == [0, 1]
    assert [(call.name, call.of_interaction) for call in episode.calls] == [("interaction_gsm8k", True)] * 2


def test_the_length_limit_counts_the_schemas(tmp_path):
    rows = toy_rows(2)
    length = len(Stage(tmp_path, rows).prompts[0].ids)
    assert length > 2 * len(Stage(tmp_path, rows, None, enable=True).prompts[0].ids)
    assert len(Stage(tmp_path, rows, data={"max_prompt_length": length, "filter_overlong_prompts": True}).prompts) == 1
    with pytest.raises(InputError, match=f"line 2: it has {length + 1} tokens"):
        Stage(tmp_path, rows, data={"max_prompt_length": length})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tool": ("support.agents.Prob", "probe")}, "entry 1: .* does not define Prob. It has Probe"),
        ({"tool": ("support.agents.Probe",)}, "entry 1 cannot be built: ValueError: it has no tool_schema"),
        ({"own": {"type": "mcp"}}, "tools of type mcp are not supported"),
        ({"tool": None, "tool_config_path": "/no/tools.yaml"}, "tool_config_path: /no/tools.yaml cannot be read"),
        ({"rows": [toy_rows(1)[0] | {"agent_name": "other"}]}, "line 1: its agent_name 'other' is none of"),
        ({"rows": [{"prompt": "text"}]}, "line 1: tool_agent needs a list of messages"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        Stage(tmp_path, **arguments)
