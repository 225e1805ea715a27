"""A model sharded with FSDP2: its micro-batches, its optimizer and its stored tensors. Internal."""
