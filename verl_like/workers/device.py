"""The machine under a rank: what it has, what it uses, and a profile of it."""

import resource
import sys
from pathlib import Path

import psutil
from torch.profiler import ProfilerActivity, profile

from verl_like.dispatch import worker_method
from verl_like.parallel.hardware import local_hardware
from verl_like.planning.plan import GIB, Hardware
from verl_like.versions import installed_versions
from verl_like.workers.base import Worker


class DeviceWorker(Worker):
    _profile: profile | None = None

    @worker_method()
    def hardware(self, nodes: int, ranks_per_node: int) -> Hardware:
        return local_hardware(self.rank.device.type, nodes, ranks_per_node)

    @worker_method()
    def versions(self) -> dict[str, str]:
        return installed_versions()

    @worker_method()
    def can_see(self, path: Path) -> bool:
        return path.exists()

    @worker_method()
    def memory(self) -> dict[str, float]:
        """In GiB. A GPU's peaks are those since the last call; a CPU rank's is its process's since the start."""
        unit = 1 if sys.platform == "darwin" else 1024
        allocated = reserved = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        if self.rank.device.type == "cuda":
            allocated, reserved = self.rank.memory_peaks.take()
        return {
            "max_memory_allocated_gb": allocated / GIB,
            "max_memory_reserved_gb": reserved / GIB,
            "cpu_memory_used_gb": psutil.Process().memory_info().rss / GIB,
        }

    @worker_method()
    def start_profile(self) -> None:
        on_gpu = [ProfilerActivity.CUDA] if self.rank.device.type == "cuda" else []
        self._profile = profile(activities=[ProfilerActivity.CPU, *on_gpu])
        self._profile.start()

    @worker_method()
    def stop_profile(self, folder: Path, step: int) -> None:
        assert self._profile is not None
        self._profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(folder / f"step_{step}_rank_{self.rank.index}.json.gz"))
        self._profile = None
