"""Micro-batches, the optimizer and stored tensors. Internal."""
