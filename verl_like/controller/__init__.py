"""Ray: the cluster, a pool of ranks on it, and groups of workers that are called like one object."""

from verl_like.controller.cluster import connect
from verl_like.controller.group import WorkerGroup
from verl_like.controller.pool import ResourcePool

__all__ = ["ResourcePool", "WorkerGroup", "connect"]
