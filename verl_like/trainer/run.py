"""A whole run: check the inputs, plan, start the workers, and start them again after a fault."""

import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from verl_like.checkpoints.run_folder import make_folder
from verl_like.checkpoints.saving import Checkpoints
from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import DeviceGroup
from verl_like.errors import InputError, OutOfMemory, WorkerError
from verl_like.parallel.hardware import local_hardware
from verl_like.planning.describe import OUT_OF_MEMORY_ADVICE, describe
from verl_like.planning.plan import GIB, Hardware, Plan
from verl_like.sharded import checksums
from verl_like.tracking.hiding import hiding
from verl_like.tracking.tracker import Tracker
from verl_like.tracking.trackers import Trackers, check_installed
from verl_like.trainer.job import Job
from verl_like.trainer.loop import Loop, already_finished
from verl_like.trainer.pool_sources import BorrowedPool, OwnPool, PoolSource
from verl_like.trainer.preemption import EXIT_STATUS, Preempted, Preemption
from verl_like.versions import installed_versions, unlike_the_driver, untested

log = logging.getLogger(__name__)
ASSUMED_HOST_BYTES = 1024 * GIB  # of a GPU node that is not there

MakeJob = Callable[[Any], Job]
OnStep = Callable[[int, dict[str, float]], bool]


@dataclass(frozen=True)
class Stored:
    """Where a run's results are."""

    folder: Path
    checkpoint: Path | None  # the newest
    checkpoint_step: int


def run(config: Config, make_job: MakeJob, pool: ResourcePool | None = None) -> int:
    """Returns the exit status. With `pool`, its ranks are used, and are left free for the next run."""
    try:
        execute(config, make_job, BorrowedPool(pool) if pool else OwnPool(), may_exit=True)
    except Preempted:
        return EXIT_STATUS
    return 0


def execute(
    config: Config, make_job: MakeJob, pools: PoolSource, on_step: OnStep | None = None, may_exit: bool = False
) -> Stored:
    """What the commands and the Python functions both do. Internal.

    After SIGTERM it saves, and raises `Preempted`. Only if it `may_exit` is `trainer.sigterm_deadline` enforced.
    """
    check_installed(config.trainer)
    for warning in untested(installed_versions()):
        log.warning(warning)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hiding(config.secrets()))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the driver's tensors are small, and idle threads would spin on the workers' cores
        preemption = stack.enter_context(Preemption(config.trainer.sigterm_deadline if may_exit else None))
        job = stack.enter_context(contextlib.closing(make_job(config)))
        config = job.config
        checkpoints = stack.enter_context(contextlib.closing(_checkpoints_of(job)))
        log.info(job.describe())
        if not checkpoints.saves and not config.trainer.val_only:
            log.warning("Nothing will be saved, not even at the end: trainer.save_freq=%d.", config.trainer.save_freq)
        if already_finished(job, checkpoints):
            return _stored(checkpoints)
        if config.trainer.dry_run:
            _plan(job, _imagined_hardware(config))
            return _stored(checkpoints)

        _fetch_weights(job)
        _make_dump_folders(config)
        checkpoints.open()
        progress = checkpoints.progress
        tracker = Trackers.start(config, checkpoints.folder.path, progress.run_id, progress.step, job.total_steps)
        stack.push(lambda failure, *_: tracker.close(failure is not None))
        stack.enter_context(pools.cluster(config))
        stack.callback(gc.unfreeze)
        _Attempts(job, pools, checkpoints, tracker, preemption, on_step).until_done()
    if preemption.requested:
        raise Preempted(f"SIGTERM ended the run. Its newest checkpoint is {checkpoints.latest}.")
    return _stored(checkpoints)


@dataclass
class _Attempts:
    job: Job
    pools: PoolSource
    checkpoints: Checkpoints
    tracker: Tracker
    preemption: Preemption
    on_step: OnStep | None

    def until_done(self) -> None:
        most_restarts = self.job.config.trainer.max_restarts if self.pools.can_restart else 0
        restarts = 0
        while True:
            try:
                with self.pools.pool(self.job.config) as pool:
                    self._train(pool)
                return
            except OutOfMemory as error:
                raise OutOfMemory(f"{error} {OUT_OF_MEMORY_ADVICE}") from None
            except WorkerError as error:
                if restarts == most_restarts or self.preemption.requested:
                    raise
                restarts += 1
                start = self.checkpoints.latest or "the beginning"
                log.warning("%s\nRestart %d of %d, from %s.", error, restarts, most_restarts, start)

    def _train(self, pool: ResourcePool) -> None:
        job = self.job
        checkpoints = self.checkpoints
        devices = DeviceGroup(pool)
        for warning in unlike_the_driver(devices.versions()):
            log.warning(warning)
        smallest = min(devices.hardware(), key=lambda hardware: (hardware.device_bytes, hardware.host_bytes))
        plan = _plan(job, smallest)
        if plan.engine and plan.engine.name == "vllm":
            self.pools.forbid_reuse()  # vLLM keeps its process groups and its allocator for good
        checkpoints.check_visible(devices)
        trainer = job.start(pool, plan)
        checkpoints.load(trainer.learners)
        gc.freeze()  # a collection that walks the libraries would hold up a step
        pool.stopping = lambda: self.preemption.requested
        loop = Loop(
            job.config, plan, pool, devices, trainer, checkpoints, self.tracker, job, checkpoints.progress, self.on_step
        )
        with self.preemption.deferred():
            loop.run()


def _checkpoints_of(job: Job) -> Checkpoints:
    parameters = {role: job.shapes[role].parameters for role in job.sources}
    rows = getattr(job, "train", None)
    return Checkpoints(job.config, parameters, rows.digest if rows else None)


def _stored(checkpoints: Checkpoints) -> Stored:
    return Stored(checkpoints.folder.path, checkpoints.latest, checkpoints.progress.step)


def _fetch_weights(job: Job) -> None:
    for source in job.sources.values():
        source.weight_files()
        checksums.verify(source.folder(weights=True))


def _make_dump_folders(config: Config) -> None:
    for key in ("rollout_data_dir", "validation_data_dir"):
        folder = getattr(config.trainer, key)
        if folder:
            make_folder(Path(folder).expanduser(), f"trainer.{key}")


def _plan(job: Job, hardware: Hardware) -> Plan:
    settings = job.config.trainer
    if settings.device_memory_gb:
        hardware = replace(hardware, device_bytes=int(settings.device_memory_gb * GIB))
    if settings.host_memory_gb:
        hardware = replace(hardware, host_bytes=int(settings.host_memory_gb * GIB))
    plan = job.plan(hardware)
    log.info("\n".join(describe(plan)))
    return plan


def _imagined_hardware(config: Config) -> Hardware:
    """For a dry run: nodes like this machine, or GPUs that are not there."""
    trainer = config.trainer
    gpus = torch.cuda.device_count()
    device = trainer.device or ("cuda" if gpus or trainer.device_memory_gb else "cpu")
    if device == "cpu":
        return local_hardware(device, trainer.nnodes, trainer.n_gpus_per_node or 1)
    if gpus:
        return local_hardware(device, trainer.nnodes, trainer.n_gpus_per_node or gpus)
    if not trainer.device_memory_gb:
        raise InputError("This machine has no GPU. To plan for GPUs elsewhere, set trainer.device_memory_gb.")
    ranks = trainer.n_gpus_per_node or 1
    return Hardware(device, "GPU", trainer.nnodes, ranks, 0, ASSUMED_HOST_BYTES, has_bfloat16=True, has_vllm=True)
