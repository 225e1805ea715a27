"""Fine-tune a language model on chats, or on pairs of a prompt and a response.

usage: python -m trainer.main_sft [--config-path FOLDER] [--config-name NAME] [--multirun] [--cfg job] KEY=VALUE ...

The keys are those of both of verl's SFT trainers, and are listed in docs/settings.md. With --multirun, KEY=A,B gives
one run for each value. --cfg job prints all settings instead of training.
"""

import os

from verl_like.api.methods import SUPERVISED
from verl_like.commands.cli import run_command, train
from verl_like.config.checks import DEVICE_VARIABLES
from verl_like.errors import InputError


def main(arguments: list[str]) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a script that still uses torchrun: its first process starts the ranks
        if os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
            raise InputError("torchrun cannot start a run on several nodes. Use a Ray cluster, and trainer.nnodes.")
        if os.environ["RANK"] != "0":
            return 0
        arguments = [*arguments, f"trainer.n_gpus_per_node={os.environ['WORLD_SIZE']}"]
        _forget_torchrun()
    return train(arguments, __doc__, SUPERVISED)


def _forget_torchrun() -> None:
    for name in list(os.environ):
        is_of_a_rank = name in DEVICE_VARIABLES and name != "CUDA_VISIBLE_DEVICES"
        if is_of_a_rank or name.startswith("TORCHELASTIC_"):
            del os.environ[name]


if __name__ == "__main__":
    run_command(main)
