"""Advantages, losses, KL and schedules, as pure tensor functions."""
