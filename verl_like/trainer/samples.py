"""The samples that a step of your own works on."""

from verl_like.sampling.batches import batch_of
from verl_like.sampling.samples import Sample, groups_of

__all__ = ["Sample", "batch_of", "groups_of"]
