tools:
  - class_name: verl_like.agents.gsm8k.Gsm8kTool
    config:
      timeout: 10
