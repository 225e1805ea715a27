"""Train a language model with PPO, GRPO or one of their family.

usage: python -m trainer.main_ppo [--config-path FOLDER] [--config-name NAME] [--multirun] [--cfg job] KEY=VALUE ...

The keys are verl's, and are listed in docs/settings.md. With --multirun, KEY=A,B gives one run for each value.
--cfg job prints all settings instead of training.
"""

from verl_like.api.methods import REINFORCEMENT
from verl_like.commands.cli import run_command, train


def main(arguments: list[str]) -> int:
    return train(arguments, __doc__, REINFORCEMENT)


if __name__ == "__main__":
    run_command(main)
