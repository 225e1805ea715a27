# What verl's launches of this name rely on. They add the tool file themselves.
data:
  train_batch_size: 256
  max_prompt_length: 2048
  max_response_length: 2048
actor_rollout_ref:
  rollout:
    multi_turn:
      enable: true
      max_assistant_turns: 5
