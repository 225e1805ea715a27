"""A training sample as a person wants to read it."""

from verl_like.sampling.samples import Sample
from verl_like.tracking.tracker import Generation


def generation_of(sample: Sample) -> Generation:
    """Of a chat, only the last message is shown: what comes before it is usually the same in every row."""
    prompt = sample.prompt.content
    if not isinstance(prompt, str):
        prompt = prompt[-1]["content"]
    if isinstance(prompt, list):
        prompt = "".join(part.get("text") or "<image>" for part in prompt)
    return Generation(str(prompt), sample.attempt.solution_str, sample.outcome.score)
