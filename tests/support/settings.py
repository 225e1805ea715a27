"""Settings as the command line gives them."""

from verl_like.commands.cli import parse_settings
from verl_like.config import load_config


def load(*arguments):
    return load_config(parse_settings(["actor_rollout_ref.model.path=model", *arguments]))
