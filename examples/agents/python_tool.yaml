# actor_rollout_ref.rollout.multi_turn.tool_config_path names this file. docs/code.md lists the keys of `config`.
tools:
  - class_name: verl_like.agents.python_tool.PythonTool
    config:
      default_timeout: 10
