"""What the supervisor gives a worker, and does with its events. A script stands in for it."""

import io
import json
import logging
import math
import os
import sys
import time
from contextlib import closing

import pytest

from aptbench_callback.config.loading import load_settings
from aptbench_callback.sidecar import supervisor
from aptbench_callback.sidecar.queue import SnapshotQueue
from aptbench_callback.sidecar.supervisor import Event, Job, Supervisor
from aptbench_callback.sidecar.worker import WarningRelay
from aptbench_callback.store.run_folder import RunFolder


def supervise(script, folder, monkeypatch, *, training=True, **settings):
    monkeypatch.setattr(supervisor, "COMMAND", ["sh", "-c", f"{script}; exec sleep 60"])
    run = RunFolder(folder)
    run.logs.mkdir()
    queue = SnapshotQueue(run, lambda _: None, "newest", settings.pop("timeout_s", 60))
    assert queue.lock.acquire()
    job = Job(run=folder, attempt=1, settings=load_settings(settings), max_context=64, devices=[])
    return closing(Supervisor(job, queue, in_training=training)), closing(queue)


def echo(kind, message=""):
    return f"""echo '{{"kind": "{kind}", "message": "{message}"}}'"""


def test_a_warning_after_the_start_is_logged_once(tmp_path, monkeypatch, caplog):
    events, log = io.StringIO(), logging.Logger("sidecar")
    log.addHandler(WarningRelay(events))
    log.info("unimportant")
    for count in (2, 2, 3):
        log.warning("%d GPUs stay idle", count)
    (tmp_path / "events").write_text(events.getvalue())
    script = f"{echo('ready')}; sleep 0.2; cat {tmp_path}/events"
    running, queue = supervise(script, tmp_path, monkeypatch)
    with queue, running as sidecar:
        sidecar.wait_until_ready(30)
        deadline = time.monotonic() + 30
        while "3 GPUs" not in caplog.text and time.monotonic() < deadline:
            sidecar.tick()
            time.sleep(0.02)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["2 GPUs stay idle", "3 GPUs stay idle"]


def test_a_warning_does_not_hide_a_hang(tmp_path, monkeypatch, caplog):
    running, queue = supervise(echo("warning", "slow"), tmp_path, monkeypatch, timeout_s=0.5)
    with queue, running as sidecar:
        sidecar.wait_until_ready(30)
    assert "The sidecar hung" in caplog.text


def test_the_worker_gets_the_settings_as_they_are(tmp_path, monkeypatch):
    given = {"min_free_gb": math.inf, "sidecar": {"vllm_args": {"a": [0.5]}, "devices": "2,1"}}
    script = f"head -n 1 > {tmp_path}/job; {echo('ready')}"
    running, queue = supervise(script, tmp_path, monkeypatch, **given)
    with queue, running as sidecar:
        sidecar.wait_until_ready(30)
    job = Job(**json.loads((tmp_path / "job").read_text()))
    assert (job.run, job.settings.model_dump()) == (tmp_path, load_settings(given).model_dump())


TORCHRUN = {"TORCHELASTIC_RUN_ID": "job", "OMP_NUM_THREADS": "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity")
@pytest.mark.parametrize(
    ("variables", "cores", "how", "threads"),
    [
        (TORCHRUN, 12, {}, "6"),
        (TORCHRUN, 224, {}, "16"),
        ({}, 1, {}, "1"),
        ({"OMP_NUM_THREADS": "3"}, 12, {}, "3"),
        (TORCHRUN, 12, {"mode": "blocking"}, "all"),
        ({}, 12, {"training": False}, "all"),
    ],
)
def test_the_worker_leaves_cores_to_training(variables, cores, how, threads, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    script = echo("ready", "'${OMP_NUM_THREADS:-all}'")
    running, queue = supervise(script, tmp_path, monkeypatch, **how)
    with queue, running as sidecar:
        sidecar.wait_until_ready(30)
        assert sidecar.ready == Event(kind="ready", message=threads)
