"""Settings of multi-turn rollout."""

from typing import Literal

from verl_like.config.section import Count, Positive, Section


class MultiTurnConfig(Section):
    enable: bool = False
    """Run episodes of several turns. Any of the three paths below does so too."""
    tool_config_path: str | None = None
    """A YAML file of tool classes."""
    function_tool_path: str | None = None
    """A Python file of functions marked with `function_tool`."""
    interaction_config_path: str | None = None
    """A YAML file of simulated users."""
    format: Literal["hermes", "qwen", "chatml"] = "hermes"
    """How the model writes a call. The last two are verl 0.4's names for the first."""
    max_assistant_turns: Count | None = None
    """The most turns of the model in an episode."""
    max_user_turns: Count | None = None
    """The most rounds of replies in an episode, from tools or a user."""
    max_parallel_calls: Count = 1
    """Calls of one turn that are run. The others are dropped and counted."""
    run_last_calls: bool = False
    """True also runs the calls of a turn that reaches a turn limit, for their step rewards. No reply follows."""
    calls_in_reasoning: bool = False
    """True also runs the calls that stand within `<think>`."""
    max_tool_response_length: Count = 256
    """The most characters of a tool's reply that the model sees."""
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    """Which part of a longer reply is cut."""
    tool_timeout: Positive = 60.0
    """Seconds per call, without the time spent queueing. A tool's own `config.timeout` replaces it."""
    max_concurrent_calls: Count = 64
    """Calls of one tool or simulated user at once, over all engines. Its own `config.max_concurrency` replaces it."""
    max_consecutive_failures: Count = 200
    """Stop the run when so many calls of one tool in a row, beside one engine, have raised or timed out."""

    @property
    def on(self) -> bool:
        return self.enable or bool(self.tool_config_path or self.function_tool_path or self.interaction_config_path)


class AgentConfig(Section):
    default_agent_loop: str | None = None
    """For rows without `agent_name`. Unset: `tool_agent` with `multi_turn`, otherwise `single_turn_agent`."""
    agent_loop_config_path: str | None = None
    """A YAML list of `{name, _target_}`: your own agent loops."""
