"""Put questions to an exported model, with transformers alone. Each line is a chat of its own; Ctrl-D ends.

usage: python examples/chat.py MODEL_FOLDER [QUESTION ...]
"""

import sys
from collections.abc import Iterator

from transformers import AutoModelForCausalLM, AutoTokenizer

MOST_TOKENS = 128


def typed_questions() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            return


def main(folder: str, *questions: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for question in questions or typed_questions():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (ids,) = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)
        print(tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
