"""The batch sizes that get a CUDA graph."""


def batch_sizes(largest: int) -> list[int]:
    """Ascending. Small batches are bound by reading the weights, so padding them costs little."""
    ladder = [4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, *range(256, 512, 64), *range(512, largest, 128)]
    smaller = [size for size in ladder if size < largest]
    return [*smaller, largest]
