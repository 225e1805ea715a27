interaction:
  - name: gsm8k
    class_name: verl_like.agents.gsm8k.Gsm8kInteraction
