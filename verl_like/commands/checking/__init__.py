"""The parts of `python -m trainer.self_check`. Internal."""
