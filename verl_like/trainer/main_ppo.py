"""Train a language model with PPO, GRPO or one of their family.

usage: python -m trainer.main_ppo [--config-path FOLDER] [--config-name NAME] KEY=VALUE ...

The keys are verl's, and are listed in docs/settings.md.
"""

from verl_like.config import load_config
from verl_like.trainer.cli import parse_settings, run_command


def main(arguments: list[str]) -> int:
    config = load_config(parse_settings(arguments, __doc__))
    if config.trainer.dry_run == "config":
        print("The settings are valid.")
        return 0
    # These take seconds to import, which wrong settings should not wait for.
    from verl_like.trainer.ppo_job import PpoJob
    from verl_like.trainer.run import run

    return run(config, PpoJob)


if __name__ == "__main__":
    run_command(main)
