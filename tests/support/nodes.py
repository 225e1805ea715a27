"""Several Ray nodes on this machine's loopback, for the real cluster scripts."""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path

# Stands for `ray` on the PATH. It is Ray's own command, with what small nodes on one machine need.
RAY = f"""#!{sys.executable}
import os, sys, types

os.environ.pop("GLOO_SOCKET_IFNAME", None)  # the ranks have to find their interface
if sys.argv[1] == "start":
    from support.nodes import free_port

    options = ["--num-cpus=1", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
    options += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={{free_port()}}"]
    if "--head" in sys.argv:
        options += [f"--ray-client-server-port={{free_port()}}", f"--dashboard-port={{free_port()}}"]
    sys.argv[2:2] = options  # the script's own options come later, and win

from ray.scripts import scripts

# The switch that binds Ray to 127.0.0.1 also makes its command refuse a second node, so the command alone ignores it.
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {{"ENABLE_RAY_CLUSTER": True}})
scripts.main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def ray_on_one_machine():
    """The variables for it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Ray's sockets need a short path
        command = Path(folder, "bin/ray")
        command.parent.mkdir()
        command.write_text(RAY)
        command.chmod(0o755)
        yield {
            "PATH": os.pathsep.join([str(command.parent), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
        }


def fresh_account(folder):
    """The variables of an account that has no token for Ray."""
    home = Path(tempfile.mkdtemp(prefix="home-", dir=folder))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or a head would ask cloud metadata addresses
    return {"HOME": str(home), "RAY_AUTH_MODE": "token"}
