"""The program that the server's Python runs: SGLang's own server, with two of its parts replaced.

That Python need not have this package, so nothing of it is imported. No other file touches SGLang's classes.
"""

import contextvars
import copy
import functools
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any


def main(folder: Path) -> None:
    threading.Thread(target=end_with_worker, args=(folder,), daemon=True).start()
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    settings = json.loads((folder / "settings.json").read_text())
    for name in settings["arguments"].keys() - ServerArgs.__dataclass_fields__.keys():
        sys.exit(f"This SGLang has no argument {name}. See actor_rollout_ref.rollout.engine_kwargs.sglang.")
    launch_server(
        ServerArgs(**settings["arguments"]),
        init_tokenizer_manager_func=start_tokenizer_manager,
        run_scheduler_process_func=functools.partial(run_scheduler, settings["vocabulary"]),
    )


def end_with_worker(folder: Path) -> None:
    """The worker holds the other end of standard input, which closes even if the worker is killed."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def run_scheduler(vocabulary: int, *arguments: Any) -> None:
    from sglang.srt.layers.sampler import Sampler, register_sampler_backend
    from sglang.srt.managers.scheduler import run_scheduler_process

    class TruncatingSampler(Sampler):
        """Truncates before SGLang draws, so that a log-prob is that of the distribution which was sampled."""

        def forward(self, output: Any, info: Any, *others: Any) -> Any:
            logits = output.next_token_logits
            logits[:, vocabulary:] = -float("inf")  # spare rows of the output layer
            truncates = info.need_top_k_sampling or info.need_top_p_sampling or info.need_min_p_sampling
            if truncates and not info.is_all_greedy:
                logits.masked_fill_(left_out(logits, info), -float("inf"))
                info = copy.copy(info)
                info.need_top_k_sampling = info.need_top_p_sampling = info.need_min_p_sampling = False
            return super().forward(output, info, *others)

    register_sampler_backend("pytorch", TruncatingSampler)
    run_scheduler_process(*arguments)


def left_out(logits: Any, info: Any) -> Any:
    """For each row and token, whether min-p, top-k or top-p drops it. They apply in that order."""
    import torch

    probs, order = (logits / info.temperatures).softmax(-1).sort(descending=True)
    dropped = probs < probs[:, :1] * info.min_ps[:, None]
    dropped |= torch.arange(probs.shape[1], device=probs.device) >= info.top_ks[:, None]
    probs.masked_fill_(dropped, 0)
    likelier = probs.cumsum(-1) - probs
    dropped |= (likelier >= info.top_ps[:, None] * probs.sum(-1, keepdim=True)) & (info.top_ps[:, None] < 1)
    return torch.empty_like(dropped).scatter_(1, order, dropped)


def start_tokenizer_manager(*arguments: Any) -> Any:
    from sglang.srt.entrypoints.engine import init_tokenizer_manager

    manager, templates = init_tokenizer_manager(*arguments)
    if manager.mm_processor:
        keep_token_ids(manager.mm_processor)
    return manager, templates


def keep_token_ids(processor: Any) -> None:
    """SGLang would decode a prompt with images and tokenise it again, which changes the ids that were sampled."""
    import torch

    process_request = processor.process_mm_data_async
    process_images = processor._process_and_collect_mm_items
    given_ids: contextvars.ContextVar[list[int]] = contextvars.ContextVar("given_ids")

    async def request_with_its_ids(*, input_text: list[int], image_data: list[Any], **others: Any) -> Any:
        given_ids.set(input_text)
        placeholders = processor.mm_tokens.image_token * len(image_data)
        output = await process_request(input_text=placeholders, image_data=image_data, **others)
        output.input_ids = input_text
        return output

    def images_within_the_ids(**arguments: Any) -> Any:
        items, own_ids, processed = process_images(**arguments)
        ids = torch.tensor(given_ids.get())
        image_tokens = int((own_ids == processor.mm_tokens.image_token_id).sum())
        places = (ids == processor.mm_tokens.image_token_id).nonzero()[:, 0]
        after_images = int(places[image_tokens - 1]) + 1 if image_tokens <= len(places) else len(ids) + 1
        if after_images > len(ids) or after_images in places:
            raise ValueError("SGLang and the trainer's transformers turn an image into different tokens.")
        ids[after_images:] = 0  # a placeholder that the model has sampled is a token like any other
        return items, ids, processed

    processor.process_mm_data_async = request_with_its_ids
    processor._process_and_collect_mm_items = images_within_the_ids


if __name__ == "__main__":
    main(Path(sys.argv[1]))
