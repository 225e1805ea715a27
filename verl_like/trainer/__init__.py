"""The training loop and the commands."""
