"""Joining a Ray cluster, or starting an embedded one that stays on this machine's loopback."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError

from verl_like.controller import ray_private
from verl_like.controller.reaper import reaping
from verl_like.environment import variables_set
from verl_like.errors import InputError

log = logging.getLogger(__name__)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "VLLM_HOST_IP": "127.0.0.1",
    "RAY_free_objects_period_milliseconds": "0",  # freed late, a step's objects would pile up in the driver's memory
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
OBJECT_STORE_BYTES = 2 * 2**30  # batches are small, and larger ones spill


@contextlib.contextmanager
def connect(ray_init: Mapping[str, Any] | None = None, nodes: int = 1) -> Iterator[None]:
    """`ray_init` are further arguments of `ray.init`. If this process has Ray running already, that is used."""
    if ray.is_initialized():
        yield
        return
    arguments = _init_arguments(ray_init or {})
    address = address_of(ray_init or {})
    arguments.pop("address", None)
    if nodes > 1 and address == "local":
        raise InputError(
            f"trainer.nnodes={nodes} needs a running Ray cluster. Use `ray job submit`, or set RAY_ADDRESS."
        )
    own_id = None
    with contextlib.ExitStack() as stack:
        try:
            with _own_sigterm_handler():
                if address == "local":
                    _in_a_lasting_thread(lambda: _start_embedded(arguments))
                    stack.enter_context(reaping(_agents()))
                else:
                    _join(address, arguments)
            own_id = connection_id()
            yield
        finally:
            if own_id is None or own_id == connection_id():  # or else the caller has made a connection of its own
                ray.shutdown()


def address_of(ray_init: Mapping[str, Any]) -> str:
    """Where `connect` goes. "local" stands for an embedded cluster."""
    return ray_init.get("address") or os.environ.get("RAY_ADDRESS") or _running_cluster() or "local"


def connection_id() -> str | None:
    """It differs for each `ray.init` of this process. None while there is no connection."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def _init_arguments(ray_init: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in ray_init.items() if value is not None}
    runtime_env = {name: value for name, value in arguments.get("runtime_env", {}).items() if value is not None}
    # Variables go to each worker when it is made: a job that has its own would refuse them here.
    runtime_env.pop("env_vars", None)
    arguments["runtime_env"] = runtime_env or None
    arguments.setdefault("logging_level", logging.ERROR)
    return arguments


def _join(address: str, arguments: dict[str, Any]) -> None:
    for name in arguments.keys() & {"num_cpus", "num_gpus", "object_store_memory"}:
        value = arguments.pop(name)
        log.info("No effect: ray_kwargs.ray_init.%s=%s (the cluster runs already).", name, value)
    if address != "auto" and "://" not in address and not _answers(address):
        raise InputError(f"No Ray cluster answers at {address} (RAY_ADDRESS or ray_kwargs.ray_init.address).")
    _init(address, arguments)


def _start_embedded(arguments: dict[str, Any]) -> None:
    """Ray's own processes inherit SIGTERM as blocked, so that they outlive a pre-emption until the run has saved."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(variables_set(EMBEDDED))
            stack.enter_context(ray_private.on_loopback())
            if not arguments.get("include_dashboard"):
                stack.enter_context(ray_private.without_api_server())
            _init("local", {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES} | arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _in_a_lasting_thread(start: Callable[[], None]) -> None:
    """Linux kills Ray's processes when the thread that started them ends, and a kept cluster outlives its caller."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started: Future[None] = Future()

    def start_and_stay() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        threading.Event().wait()

    threading.Thread(target=start_and_stay, name="parent of Ray", daemon=True).start()
    started.result()


def _agents() -> list[int]:
    """The rest of an embedded Ray dies with a killed driver. These would try for a minute to report it."""
    return [child.pid for child in psutil.Process(ray_private.raylet_pid()).children()]


def _init(address: str, arguments: dict[str, Any]) -> None:
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    try:
        ray.init(address, **arguments)
    except AuthenticationError as error:
        raise InputError(
            "Ray refused this run for its authentication token. Set RAY_AUTH_TOKEN to what `ray get-auth-token` "
            f"prints on the cluster's head. Ray says: {error}"
        ) from None
    except (ConnectionError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Ray cannot start (see ray_kwargs.ray_init): {error}") from None


def _running_cluster() -> str | None:
    """The one that `ray start` made on this machine."""
    address = ray_private.noted_address()
    return address if address and _answers(address) else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs one that exits at once."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # outside the main thread, Ray could not have changed it either
            signal.signal(signal.SIGTERM, handler)
