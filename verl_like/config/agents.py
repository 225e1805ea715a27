"""Settings of multi-turn rollout."""

from typing import Literal

from verl_like.config.section import Count, InFile, Positive, Section

ToolFormat = Literal[
    "hermes",
    "qwen3_coder",
    "llama3_json",
    "gpt-oss",
    "seed",
    "glm",
    "minimax",
    "kimi",
    "deepseek_v4",
    "gemma4",
    "qwen",
    "chatml",
]


class MultiTurnConfig(Section):
    enable: bool = False
    """Run episodes of several turns. Any of the three paths below does so too."""
    tool_config_path: str | None = None
    """A YAML file of tool classes."""
    function_tool_path: str | None = None
    """A Python file of functions marked with `function_tool`."""
    interaction_config_path: str | None = None
    """A YAML file of simulated users."""
    format: ToolFormat | None = None
    """How the model writes a call. Unset: as its chat template does. `qwen` and `chatml` mean `hermes`."""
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
    """For rows without `agent_name`. Unset: `agent`, `environment` or `tool_agent` if set up, else one turn."""
    agent_loop_config_path: str | None = None
    """A YAML list of `{name, _target_}`: your own agent loops."""
    function: InFile | None = None
    """`FILE.py:NAME` of your agent, `run(client, row)`. It calls the policy through an OpenAI client."""
    environment: InFile | None = None
    """`FILE.py:NAME` of your environment, a class with `reset(row)` and `step(action)`."""
    max_tokens_per_call: Count | None = None
    """The most tokens that the model writes in one call of an agent, or in one turn in an environment."""
    out_of_budget_score: float = 0.0
    """The score of an agent that raises after its episode has run out of tokens or turns."""
    timeout: Positive = 600.0
    """Seconds for one episode of an agent or an environment, without the time that it waits for the model."""
    processes: Count | None = None
    """That run them, for each engine. Each runs up to 64 episodes at once. Unset: half the cores, at most 8."""
    host: str = "127.0.0.1"
    """The address on which the agents' endpoint listens."""

    @property
    def programs(self) -> dict[str, str]:
        """The agent and the environment that are set, by the names of their loops."""
        given = {"agent": self.function, "environment": self.environment}
        return {name: reference for name, reference in given.items() if reference}

    @property
    def has_own_loops(self) -> bool:
        """Whether episodes may have prompts and scores that do not come from the rows and the reward function."""
        return bool(self.agent_loop_config_path or self.programs)
