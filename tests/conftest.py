import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from support import ROOT, missing, save_checkpoint

from aptbench_callback.base.garbage import collect_less_often

collect_less_often()
os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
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
