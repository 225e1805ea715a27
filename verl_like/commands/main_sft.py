"""Fine-tune a language model on chats, or on pairs of a prompt and a response.

usage: python -m trainer.main_sft [--config-path FOLDER] [--config-name NAME] KEY=VALUE ...

The keys are those of both of verl's SFT trainers, and are listed in docs/settings.md.
"""

import os
from typing import Any

from verl_like.commands.cli import parse_settings, run_command, train
from verl_like.config.checks import DEVICE_VARIABLES
from verl_like.config.sft import SFT, load_sft_config
from verl_like.errors import InputError


def main(arguments: list[str]) -> int:
    layout: dict[str, Any] = {}
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a script that still uses torchrun: its first process starts the ranks
        if os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
            raise InputError("torchrun cannot start a run on several nodes. Use a Ray cluster, and trainer.nnodes.")
        if os.environ["RANK"] != "0":
            return 0
        layout["trainer.n_gpus_per_node"] = int(os.environ["WORLD_SIZE"])
        for name in list(os.environ):
            if name.startswith("TORCHELASTIC_") or name in DEVICE_VARIABLES[1:]:
                del os.environ[name]
    return train(load_sft_config(parse_settings(arguments, __doc__, SFT) | layout), "verl_like.trainer.sft:SftJob")


if __name__ == "__main__":
    run_command(main)
