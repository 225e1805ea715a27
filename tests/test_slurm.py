"""scripts/slurm.sh under a real Slurm, whose two nodes are both this machine."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.nodes import free_port, fresh_account, ray_on_one_machine
from support.runs import ROOT, Command, arguments_of, parse_steps, toy_settings
from support.waiting import wait_until
from verl_like.checkpoints.run_folder import RunFolder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.getuid() != 0 or not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])),
        reason="needs root, munge and Slurm",
    ),
]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=100
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=150
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=3600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture
def slurm(tmp_path):
    """Runs one of Slurm's commands on a fresh account, and gives its output."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        folder.chmod(0o755)
        ports = [free_port() for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=ports))
        environment = stack.enter_context(ray_on_one_machine()) | fresh_account(tmp_path)
        environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "RAY_PORT": str(free_port())}

        def start(*arguments):
            return stack.enter_context(Command(tmp_path, arguments, environment))

        def call(*arguments):
            return subprocess.check_output(arguments, env=os.environ | environment, cwd=tmp_path, text=True).strip()

        call("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files).wait_until(
            (folder / "munge.socket").exists
        )
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "first")
        start("slurmd", "-D", "-N", "second")
        yield call
        call("scancel", "--signal=KILL", "--user=root")
        wait_until(lambda: not call("squeue", "--noheader"), lambda: call("squeue"))


def test_a_job_saves_when_it_is_preempted_or_cancelled_and_resumes_when_it_is_requeued(slurm, tmp_path):
    log = tmp_path / "job.txt"
    log.touch()
    settings = toy_settings(tmp_path, {"trainer.save_freq": 10000, "trainer.total_training_steps": 10000})
    options = ["--parsable", "--nodes=2", "--gpus-per-node=0", f"--output={log}"]
    job = slurm("sbatch", *options, ROOT / "scripts/slurm.sh", *arguments_of(settings))

    def wait_for(pattern):
        wait_until(lambda: re.search(pattern, log.read_text(), re.DOTALL), log.read_text)

    def saved_steps():
        return list(RunFolder(str(tmp_path / "run")).steps())

    wait_for("2 node.*step:2 ")
    assert "mem=16000M" in slurm("scontrol", "show", "job", job)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_for("Saved ")  # long before GraceTime ends
    (preempted_at,) = saved_steps()

    wait_for(rf"Resuming from \S*global_step_{preempted_at}\..*step:{preempted_at + 1} ")
    slurm("scancel", job)
    # Ray does not keep the nodes until KillWait has passed.
    wait_until(lambda: not slurm("squeue", "--noheader"), log.read_text, seconds=100)
    assert saved_steps() == [preempted_at, max(parse_steps(log.read_text()))], log.read_text()
