"""Train a language model with PPO, GRPO or one of their family.

usage: python -m trainer.main_ppo [--config-path FOLDER] [--config-name NAME] KEY=VALUE ...

The keys are verl's, and are listed in docs/settings.md.
"""

from verl_like.commands.cli import parse_settings, run_command, train
from verl_like.config import load_config


def main(arguments: list[str]) -> int:
    return train(load_config(parse_settings(arguments, __doc__)), "verl_like.trainer.ppo_job:PpoJob")


if __name__ == "__main__":
    run_command(main)
