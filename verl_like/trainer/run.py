"""A whole run: check the inputs, plan, start the workers, and start them again after a fault."""

import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from verl_like.checkpoints.run_folder import make_folder
from verl_like.checkpoints.saving import Checkpoints
from verl_like.config import Config
from verl_like.controller import ResourcePool, WorkerGroup, connect
from verl_like.errors import InputError, OutOfMemory, RunError, WorkerError
from verl_like.parallel.hardware import local_hardware
from verl_like.planning.describe import OUT_OF_MEMORY_ADVICE, describe
from verl_like.planning.plan import GIB, Hardware, Plan
from verl_like.tracking.trackers import Tracker, Trackers, check_installed
from verl_like.trainer.job import Job
from verl_like.trainer.loop import Loop
from verl_like.trainer.preemption import EXIT_STATUS, Preemption
from verl_like.versions import installed_versions, unlike_the_driver, untested
from verl_like.workers.device import DeviceWorker

log = logging.getLogger(__name__)
ASSUMED_HOST_BYTES = 1024 * GIB  # of a GPU node that is not there


def run(config: Config, make_job: Callable[[Any], Job], pool: ResourcePool | None = None) -> int:
    """Returns the exit status. With `pool`, its ranks are used, and are left free for the next run."""
    check_installed(config.trainer)
    for warning in untested(installed_versions()):
        log.warning(warning)
    torch.set_num_threads(1)  # the driver's tensors are small, and idle threads would spin on the workers' cores
    with contextlib.ExitStack() as stack:
        preemption = stack.enter_context(Preemption(config.trainer.sigterm_deadline))
        job = stack.enter_context(contextlib.closing(make_job(config)))
        config, parameters = job.config, {role: job.shapes[role].parameters for role in job.sources}
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(config, parameters)))
        log.info(job.describe())
        if not checkpoints.saves and not config.trainer.val_only:
            log.warning("Nothing will be saved, not even at the end: trainer.save_freq=%d.", config.trainer.save_freq)
        if config.trainer.dry_run:
            _plan(config, job, _imagined_hardware(config))
            return 0
        for source in job.sources.values():
            source.weight_files()
        for key in ("rollout_data_dir", "validation_data_dir"):
            if folder := getattr(config.trainer, key):
                make_folder(Path(folder).expanduser(), f"trainer.{key}")
        checkpoints.open()
        progress = checkpoints.progress
        tracker = Trackers(config.trainer, progress.run_id, config.recorded(), (progress.step, job.total_steps))
        stack.push(lambda failure, *_: tracker.close(failure is not None))
        stack.enter_context(connect(config.ray_kwargs.ray_init, config.trainer.nnodes))
        _Attempts(config, job, checkpoints, tracker, preemption).until_done(pool)
    return EXIT_STATUS if preemption.requested else 0


class _Attempts:
    def __init__(
        self, config: Config, job: Job, checkpoints: Checkpoints, tracker: Tracker, preemption: Preemption
    ) -> None:
        self._config, self._job, self._checkpoints = config, job, checkpoints
        self._tracker, self._preemption = tracker, preemption

    def until_done(self, given: ResourcePool | None) -> None:
        restarts = 0 if given else self._config.trainer.max_restarts
        for restart in range(1, restarts + 2):
            try:
                with given.borrowed() if given else ResourcePool.of(self._config) as pool:
                    return self._train(pool)
            except OutOfMemory as error:
                raise OutOfMemory(f"{error} {OUT_OF_MEMORY_ADVICE}") from None
            except WorkerError as error:
                if restart > restarts or self._preemption.requested:
                    raise
                start = self._checkpoints.latest or "the beginning"
                log.warning("%s\nRestart %d of %d, from %s.", error, restart, restarts, start)

    def _train(self, pool: ResourcePool) -> None:
        config, job, checkpoints = self._config, self._job, self._checkpoints
        devices = WorkerGroup(pool, "device", DeviceWorker)
        for warning in unlike_the_driver(devices.versions()):
            log.warning(warning)
        found: list[Hardware] = devices.hardware(pool.nodes, pool.ranks_per_node)
        plan = _plan(config, job, min(found, key=lambda hardware: (hardware.device_bytes, hardware.host_bytes)))
        checkpoints.check_visible(devices)
        trainer = job.start(pool, plan)
        checkpoints.load(trainer.learners)
        gc.freeze()  # a collection that walks the libraries would hold up a step
        pool.stopping = lambda: self._preemption.requested
        loop = Loop(config, plan, pool, devices, trainer, checkpoints, self._tracker, job, checkpoints.progress)
        try:
            with self._preemption.deferred():
                loop.run()
        except RunError:
            with contextlib.suppress(RunError):  # a save that is under way may still succeed
                checkpoints.wait()
            raise


def _plan(config: Config, job: Job, hardware: Hardware) -> Plan:
    sizes = {"device_bytes": config.trainer.device_memory_gb, "host_bytes": config.trainer.host_memory_gb}
    given = {name: int(size * GIB) for name, size in sizes.items() if size}
    plan = job.plan(replace(hardware, **given))  # type: ignore[arg-type]
    log.info("\n".join(describe(plan)))
    return plan


def _imagined_hardware(config: Config) -> Hardware:
    """For a dry run: nodes like this machine, or GPUs that are not there."""
    trainer, gpus = config.trainer, torch.cuda.device_count()
    device = trainer.device or ("cuda" if gpus or trainer.device_memory_gb else "cpu")
    ranks = trainer.n_gpus_per_node or (max(gpus, 1) if device == "cuda" else 1)
    if device == "cpu" or gpus:
        return local_hardware(device, trainer.nnodes, ranks)
    if not trainer.device_memory_gb:
        raise InputError("This machine has no GPU. To plan for GPUs elsewhere, set trainer.device_memory_gb.")
    return Hardware(device, "GPU", trainer.nnodes, ranks, 0, ASSUMED_HOST_BYTES, has_bfloat16=True, has_vllm=True)
