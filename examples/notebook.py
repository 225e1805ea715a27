"""Train twice in one process, on rows and a reward that are in memory."""

import verl_like

rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}]} for a in range(4) for b in range(4)]
settings = {"adv_estimator": "grpo", "n": 8, "train_batch_size": 4, "max_response_length": 16, "total_epochs": 1}


def shorter_than(limit):
    return lambda solution_str: min(1.0, limit / (1 + len(solution_str)))


for limit in (10, 20):  # the second call reuses the workers of the first
    result = verl_like.train("HuggingFaceTB/SmolLM2-135M-Instruct", rows, shorter_than(limit), lr=1e-5, **settings)
    print(f"limit {limit}:", result.curve("critic/score/mean"), result.model_path)
