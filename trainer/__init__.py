"""Short names for the commands, as in `python -m trainer.main_ppo`."""
