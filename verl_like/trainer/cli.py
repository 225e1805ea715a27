"""The command-line helpers that a script with a loop of its own imports."""

from verl_like.commands.cli import parse_settings, run_command

__all__ = ["parse_settings", "run_command"]
