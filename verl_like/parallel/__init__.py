"""Ranks, FSDP2, Ulysses and moving tensors off the device. Internal."""
