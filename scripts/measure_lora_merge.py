"""How much of a LoRA adapter's effect on log-probs survives a merge into bfloat16 weights.

    python scripts/measure_lora_merge.py [--model NAME] [--steps N] [--lr LR ...]

It trains adapters by the policy gradient on a third of a set of sampled responses, and measures on the rest.
"""

import argparse
import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_like.models import lora

GROUP = 4
GROUPS = 12
TRAINED = 4 * GROUP
RESPONSE_TOKENS = 24
ADAPTER = lora.Lora(rank=32, alpha=32)


class WideProducts(TorchFunctionMode):
    """Products summed in float32 and rounded once, as on a GPU. Most CPUs are very slow in bfloat16."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not F.linear:
            return function(*arguments, **(keywords or {}))
        wide = [None if tensor is None else tensor.float() for tensor in arguments]
        return F.linear(*wide).to(arguments[0].dtype)


def sample(model: Any, tokenizer: Any) -> Tensor:
    """[responses, tokens]. The prompts are sums of two-digit numbers, so all have one length."""
    sums = torch.randint(10, 100, (GROUPS, 2)).tolist()
    prompts = [f"<|im_start|>user\nWhat is {a} + {b}?<|im_end|>\n<|im_start|>assistant\n" for a, b in sums]
    return model.generate(
        **tokenizer(prompts, return_tensors="pt"),
        do_sample=True,
        top_k=0,
        num_return_sequences=GROUP,
        min_new_tokens=RESPONSE_TOKENS,
        max_new_tokens=RESPONSE_TOKENS,
    )


def advantages_of(ids: Tensor, tokenizer: Any) -> Tensor:
    """GRPO's, for a reward that counts digits."""
    texts = tokenizer.batch_decode(ids[:, -RESPONSE_TOKENS:])
    rewards = torch.tensor([sum(map(str.isdigit, text)) for text in texts]).float().view(-1, GROUP)
    centred = rewards - rewards.mean(1, keepdim=True)
    return (centred / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)


def log_probs(model: Any, ids: Tensor) -> Tensor:
    with WideProducts():
        logits = model(ids[:, :-1], logits_to_keep=RESPONSE_TOKENS, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(-1, ids[:, -RESPONSE_TOKENS:, None])[..., 0]


def train(base: Any, ids: Tensor, advantages: Tensor, lr: float, steps: int) -> Any:
    model = copy.deepcopy(base)
    lora.add_adapter(model, ADAPTER, "model", model.get_output_embeddings(), train_head=False)
    adapter = {name: lora.initial_value(name, p.shape) for name, p in model.named_parameters() if ".lora_" in name}
    model.load_state_dict(adapter, strict=False, assign=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (-advantages * log_probs(model, ids)).mean().backward()
        optimizer.step()
    return model


def in_bfloat16(model: Any) -> Any:
    """The rotary tables stay in float32."""
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    return narrow


def merge(base: Any, adapted: Any, dtype: torch.dtype) -> Any:
    """A float32 model whose weights bfloat16 can hold. A merge in float32 is rounded to the nearest."""
    model = copy.deepcopy(base)
    for name, weight in lora.merged(adapted, adapted.named_parameters(), dtype):
        model.get_parameter(name).copy_(weight.bfloat16())
    return model


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


@torch.no_grad()
def report(base: Any, adapted: Any, ids: Tensor, before: Tensor) -> None:
    exact = log_probs(adapted, ids)
    effect = exact - before
    unmerged = rms(log_probs(in_bfloat16(adapted), ids) - exact)
    print(f"  effect {rms(effect):.4f}; error of the unmerged adapter in bfloat16 {unmerged:.4f}")
    for name, dtype in (("nearest", torch.float32), ("stochastic", torch.bfloat16)):
        model = merge(base, adapted, dtype)
        merged_log_probs = log_probs(model, ids)
        slope = float(((merged_log_probs - before) * effect).sum() / effect.square().sum())
        total = rms(log_probs(in_bfloat16(model), ids) - exact)
        error = rms(merged_log_probs - exact)
        print(f"  {name}: slope {slope:.2f}, error {error:.4f}, error in bfloat16 {total:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4])
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    ids = sample(base, tokenizer)
    trained = ids[:TRAINED]
    held_out = ids[TRAINED:]
    with torch.no_grad():
        before = log_probs(base, held_out)
        base_error = rms(log_probs(in_bfloat16(base), held_out) - before)
    print(f"error of the base model in bfloat16 {base_error:.4f}")
    for lr in options.lr:
        print(f"lr {lr:g}, {options.steps} steps")
        adapted = train(base, trained, advantages_of(trained, tokenizer), lr, options.steps)
        report(base, adapted, held_out, before)


if __name__ == "__main__":
    main()
