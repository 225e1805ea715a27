"""Python runs this at the start of every process of the tests. It acts only in Ray's workers."""

import os
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    if os.environ.get("RANKS_SHARE_A_GPU"):
        # NCCL refuses two ranks on one GPU of one host, so each rank passes for another host.
        os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"

    from support.collectives import start_recording

    start_recording()
