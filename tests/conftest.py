import gc
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from support import ROOT, missing, save_checkpoint

from aptbench_callback.base.processes import collect_less_often

LEFT_OUT = Counter()

collect_less_often()
os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTHONWARNINGS": "ignore::FutureWarning",
    "GLOO_SOCKET_IFNAME": "lo",
    # DeepSpeed looks for ninja here.
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_real_download(monkeypatch, tmp_path):
    monkeypatch.setenv("APTBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("APTBENCH_ITEMS_URL", "unset://tests-never-download")


@pytest.fixture(autouse=True)
def wandb_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # it reads the environment once


@pytest.fixture(autouse=True)
def quick_collections():
    """A backend collects garbage as it closes, which would walk every imported module again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def fork_server():
    script = str(ROOT / "tests/jobs/fork_server.py")
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, script, "serve", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            yield [sys.executable, "-I", "-S", script, path]
            server.kill()


@pytest.fixture(autouse=True)
def forked_sidecar(request, monkeypatch):
    """It is the real sidecar, but no child of the test. Jobs in other processes start their own."""
    if not any(map(request.node.get_closest_marker, ("own_sidecar", "vllm", "gpu"))):
        from aptbench_callback.sidecar import supervisor

        monkeypatch.setattr(supervisor, "COMMAND", request.getfixturevalue("fork_server"))


@pytest.fixture
def queues(monkeypatch):
    """The snapshot queues that this process opens, for a test to shorten their time limit."""
    from aptbench_callback.sidecar.queue import SnapshotQueue

    opened, build = [], SnapshotQueue.__init__

    def remember(self, *arguments):
        build(self, *arguments)
        opened.append(self)

    monkeypatch.setattr(SnapshotQueue, "__init__", remember)
    return opened


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def vllm_python():
    python = ROOT / ".venv-vllm/bin/python"
    if not python.exists():
        missing("the vLLM environment (make test-vllm)")
    return str(python)


NEEDS = {
    "slow": "take long",
    "hub": "download models",
    "deepspeed": "need DeepSpeed and g++",
    "browser": "need Chromium",
    "vllm": "need vLLM (make test-vllm)",
    "extended": "CI has no time for (make test-extended)",
    "gpu": "need a GPU (make test-gpu)",
}


def pytest_deselected(items):
    """Under xdist only the workers collect, so they pass this on."""
    for item in items:
        marker = next((name for name in reversed(NEEDS) if item.get_closest_marker(name)), None)
        if marker:
            LEFT_OUT[marker] += 1
            getattr(item.config, "workeroutput", {})["left_out"] = dict(LEFT_OUT)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for marker, count in getattr(node, "workeroutput", {}).get("left_out", {}).items():
        LEFT_OUT[marker] = count


def pytest_terminal_summary(terminalreporter, config):
    if LEFT_OUT and config.getoption("markexpr").startswith("not (slow"):
        counts = ", ".join(f"{LEFT_OUT[m]} that {why}" for m, why in NEEDS.items() if LEFT_OUT[m])
        terminalreporter.write_line(f"Left out: {counts}. `make test-full` runs the others.")
