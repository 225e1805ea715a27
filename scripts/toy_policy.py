"""A small byte-level model with a supervised start, for experiments on learning."""

from collections.abc import Callable
from pathlib import Path

STEPS = 300
BATCH_SIZE = 64
IGNORED = -100


def train_supervised(folder: Path, example: Callable[[], tuple[str, str]]) -> None:
    """`example` draws a prompt and its answer. All prompts have the same length."""
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from verl_like.commands.synthetic import END, write_tokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = write_tokenizer(folder, [])
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, num_hidden_layers=2, vocab_size=384, eos_token_id=0)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(STEPS):
        examples = [example() for _ in range(BATCH_SIZE)]
        rows = [torch.tensor(tokenizer(prompt + answer + END).input_ids) for prompt, answer in examples]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED).to(device)
        ids = labels.clamp(min=0)
        labels[:, : len(examples[0][0])] = IGNORED
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
