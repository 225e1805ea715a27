"""What the controller expects of every worker."""

from verl_like.parallel.rank import Rank


class Worker:
    """One role on one rank. Methods marked with `worker_method` can be called through its group."""

    share_size = 1  # adjacent ranks that get the same part of a split argument

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    def offload(self) -> None:
        """Another role is about to work: move off the device whatever the plan says."""

    def close(self) -> None:
        """The role is being removed, and its process stays: end whatever runs in the background."""
