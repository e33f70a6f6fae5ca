"""The manual's job scripts, on a real Slurm of one node. Its GPUs are empty files.

It needs root and Debian's slurm-wlm. Everything runs in a network namespace that has only loopback.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, missing, show, statuses, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.extended, pytest.mark.timeout(1200)]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MinJobAge=3600
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=80 RealMemory=100000 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY")
MANUAL = (ROOT / "docs/training.md").read_text(encoding="utf-8")
OWN_JOB, FIRST_NODE = re.findall(r"(?s)```sh\n(#!.*?)```", MANUAL)


class Slurm:
    def __init__(self, folder):
        self.folder, self.daemons, self.inside = folder, [], ["unshare", "--net"]
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}",
        }

    def start(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for number in range(4):
            (folder / f"gpu{number}").touch()
        (folder / "munge.key").write_bytes(os.urandom(32))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{flag}={folder}/munge.{end}" for flag, end in files.items()]
        self._daemon("munged", "--foreground", "--force", *paths)
        wait_for((folder / "munge.socket").exists)
        self.inside = ["nsenter", "--net", f"--target={self.daemons[0].pid}"]
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or no name resolves
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D")

    def stop(self):
        try:
            self.run("scancel", "--partition=all")
            wait_for(lambda: not self.run("squeue", "--noheader"))
        finally:
            for daemon in reversed(self.daemons):
                daemon.terminate()
                daemon.wait()

    def run(self, *command, **options):
        command = [*self.inside, *map(str, command)]
        return subprocess.check_output(command, env=self.environment, text=True, **options).strip()

    def submit(self, folder, *arguments, script=None):
        return self.run("sbatch", "--parsable", *arguments, cwd=folder, input=script)

    def train(self, script, folder, mode, gpus):
        shutil.copy(ROOT / "tests/jobs/requeued.py", folder / "train.py")
        flags = ["--nodes=1", f"--gpus-per-node={gpus}", "--mem=8G", f"--export=ALL,MODE={mode}"]
        job = self.submit(folder, *flags, script=script)
        self.wait(job, lambda _: (folder / "standing-still").exists())
        return job

    def wait(self, job, condition):
        """Returns the job's fields, once they meet the condition. It must not end before."""
        while True:
            fields = dict(re.findall(r"(\w+)=(\S+)", self.run("scontrol", "show", "job", job)))
            if condition(fields):
                return fields
            assert fields["JobState"] not in ENDED, (fields, Path(fields["StdOut"]).read_text())
            time.sleep(0.1)

    def reach_the_time_limit(self, job):
        before = self.wait(job, lambda fields: fields["JobState"] == "RUNNING")
        started = time.mktime(time.strptime(before["StartTime"], "%Y-%m-%dT%H:%M:%S"))
        minutes = int(time.time() - started) // 60 + 2
        self.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
        self.wait(job, lambda fields: (fields["Restarts"], fields["JobState"]) == ("1", "PENDING"))
        self.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    def restarts_at_the_end(self, job):
        return int(self.wait(job, lambda fields: fields["JobState"] == "COMPLETED")["Restarts"])

    def _daemon(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            own = [*self.inside, *command]
            self.daemons.append(subprocess.Popen(own, env=self.environment, stdout=log, stderr=log))


@pytest.fixture
def slurm(tmp_path_factory):
    if os.geteuid() or not shutil.which("slurmctld"):
        missing("root and slurm-wlm")
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def test_training_and_a_scoring_job_both_outlive_their_time_limits(slurm, tmp_path):
    training = slurm.train(OWN_JOB, tmp_path, "export", gpus=1)
    results = tmp_path / "run/aptbench/results"
    scoring = slurm.submit(tmp_path, ROOT / "examples/watch.sbatch", results.parent)
    slurm.wait(scoring, lambda _: any(results.glob("*.json")))
    slurm.reach_the_time_limit(scoring)
    slurm.reach_the_time_limit(training)
    assert [slurm.restarts_at_the_end(job) for job in (training, scoring)] == [1, 1]
    assert statuses(tmp_path / "run") == dict.fromkeys(range(5), "ok")
    assert [line["step"] for line in show(tmp_path / "run") if line["attempt"] == 1] == [0, 1, 2]


def test_training_with_its_own_sidecar_outlives_a_requeue(slurm, tmp_path):
    job = slurm.train(FIRST_NODE, tmp_path, "blocking", gpus=2)
    slurm.run("scontrol", "requeue", job)
    assert slurm.restarts_at_the_end(job) == 1
    assert statuses(tmp_path / "run") == dict.fromkeys(range(5), "ok")
