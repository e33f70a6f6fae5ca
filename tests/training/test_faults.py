"""Each fault is injected into a real run, which must end normally and record the cause."""

import errno
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import wandb
import wandb_file
from support import (
    FEW_ITEMS,
    ROOT,
    at_step,
    descendants,
    is_alive,
    show,
    sidecars,
    statuses,
    tiny_trainer,
    wait_for,
)

from aptbench_callback import APTBenchCallback
from aptbench_callback.base.processes import child_environment
from aptbench_callback.sidecar import supervisor
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.trackers.registry import Trackers
from aptbench_callback.training import coordinator, exporter


def blocking(**sidecar):
    return APTBenchCallback(FEW_ITEMS, every_steps=1, mode="blocking", sidecar=sidecar)


def train(folder, callbacks, steps, **arguments):
    assert tiny_trainer(folder, callbacks, steps=steps, **arguments).train().global_step == steps
    assert sidecars() == []
    return [result["reason"] or "ok" for result in show(folder)]


def warned(caplog, text):
    return sum(text in r.message for r in caplog.records if r.levelno == logging.WARNING)


@pytest.mark.slow
@pytest.mark.own_sidecar
def test_a_sidecar_that_crashes_or_hangs_is_restarted_a_bounded_number_of_times(
    tmp_path, caplog, queues
):
    callback = blocking(restarts=1)

    def crash_while_scoring(model, control):
        [worker] = sidecars()
        worker.suspend()
        threading.Timer(2, worker.kill).start()

    def hang(model, control):
        sidecars()[0].suspend()
        queues[0].timeout_s = 2  # only now, since a start takes longer

    reasons = train(tmp_path, [at_step(1, crash_while_scoring), at_step(3, hang), callback], 5)
    assert reasons[0] == reasons[2] == "ok"
    assert "SIGKILL" in reasons[1]
    assert "hung" in reasons[3]
    assert reasons[4] == reasons[5]
    assert "stopped after 1 restarts" in reasons[4]
    assert [warned(caplog, text) for text in ("SIGKILL", "stopped after")] == [1, 1]


def test_a_sidecar_that_never_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "COMMAND", [sys.executable, "-c", "import not_installed"])
    reasons = train(tmp_path, [blocking()], 2)
    assert len(reasons) == 3
    assert all("No module named 'not_installed'" in reason for reason in reasons)


@pytest.mark.slow
def test_a_fault_that_passes_between_two_snapshots_costs_one_restart(tmp_path, monkeypatch):
    working = supervisor.COMMAND

    def break_for_a_while(model, control):
        [worker] = sidecars()
        monkeypatch.setattr(supervisor, "COMMAND", ["false"])
        worker.kill()
        time.sleep(4)
        monkeypatch.setattr(supervisor, "COMMAND", working)

    assert train(tmp_path, [at_step(1, break_for_a_while), blocking(restarts=1)], 1) == ["ok"] * 2


@pytest.mark.slow
def test_faults_of_the_disk_and_the_weights(tmp_path, monkeypatch, caplog):
    write, usage = exporter.write_slices, shutil.disk_usage

    def write_badly(path, slices):
        step = int(path.parent.name[5:14])
        if step in (1, 2):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, slices[1:] if step == 5 else slices)
        if step in (3, 4):
            content = path.read_bytes()
            path.write_bytes(content[:-64] + (b"" if step == 3 else bytes(64)))

    def set_free_space(free):
        def change(model, control):
            looks = mock.Mock(return_value=SimpleNamespace(free=free))
            monkeypatch.setattr(shutil, "disk_usage", looks)
            wait_for(lambda: looks.call_count > 1)

        return change

    def interrupt_the_file_system(model, control):
        stale = mock.Mock(side_effect=OSError(errno.ESTALE, "Stale file handle"))
        with mock.patch.object(shutil, "disk_usage", stale):
            wait_for(lambda: stale.call_count > 1)

    def poison(model, control):
        model.model.norm.weight.data[0] = torch.nan

    monkeypatch.setattr(exporter, "write_slices", write_badly)
    monkeypatch.setattr(coordinator, "_NOTE_EVERY_S", 0)
    callback = blocking(restarts=0)
    faults = [
        at_step(1, interrupt_the_file_system),
        at_step(6, set_free_space(10**6)),
        at_step(7, set_free_space(usage(tmp_path).free)),
    ]
    reasons = train(tmp_path, [*faults, at_step(8, poison), callback], 8)
    causes = ["ok", "No space", "No space", "cannot be read", "checksum", "is missing", "too full"]
    for reason, cause in zip(
        reasons, [*causes, "ok", "NaN or infinity, in model.norm"], strict=True
    ):
        assert cause in reason
    assert warned(caplog, "No space") == warned(caplog, "Stale file") == 1
    assert list((tmp_path / "aptbench/spool").iterdir()) == []


@pytest.mark.slow
def test_a_snapshot_that_vanishes_does_not_keep_training_waiting(tmp_path, monkeypatch, queues):
    callback = blocking()

    def lose_the_next(model, control):
        monkeypatch.setattr(exporter.Exporter, "_write", lambda *_: None)
        queues[0].timeout_s = 1

    reasons = train(tmp_path, [at_step(1, lose_the_next), callback], 1)
    assert reasons[0] == "ok"
    assert re.search("had not written it in 1 s|not in the spool", reasons[1])


@pytest.mark.slow
def test_wandb_raising_costs_one_warning_and_no_result(tmp_path, monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise wandb.Error("the service is gone")

    with wandb.init() as run:
        monkeypatch.setattr(run, "log", refuse)
        assert train(tmp_path, [blocking()], 2) == ["ok"] * 3
    assert warned(caplog, "the service is gone") == 1


def test_a_stuck_wandb_service_holds_no_step_and_loses_no_result(tmp_path, caplog):
    trackers = Trackers(TrackerContext(RunFolder(tmp_path)))
    with wandb.init():
        [service] = descendants("wandb-core")
        service.suspend()
        try:
            trackers.add(Evaluation(step=5, attempt=1, status="skipped"), {})
            trackers.advance(5)
            assert warned(caplog, "does not answer") == 1
        finally:
            service.resume()
        wait_for(lambda: "aptbench-background" not in [t.name for t in threading.enumerate()])
        trackers.close()
    [file] = wandb_file.files(tmp_path)
    assert wandb_file.curve(file, "aptbench_health/skipped") == [(5, 1)]


@pytest.mark.slow
def test_an_exception_ends_the_sidecar_though_the_process_lives_on(tmp_path):
    def fail(model, control):
        assert sidecars()
        raise MemoryError

    callback = blocking()
    with pytest.raises(MemoryError):
        tiny_trainer(tmp_path, [at_step(1, fail), callback]).train()
    wait_for(lambda: not sidecars(), seconds=10)
    assert statuses(tmp_path) == {0: "ok"}
    retried = tiny_trainer(tmp_path, [APTBenchCallback(FEW_ITEMS, mode="export")], steps=1)
    retried.train()  # as in a notebook: the folder is free again
    assert list(tmp_path.glob("aptbench/parallel-*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_training_as_it_would_have_and_the_sidecar_too(ending, tmp_path):
    command = [sys.executable, ROOT / "tests/jobs/until_stopped.py", tmp_path, *supervisor.COMMAND]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}) as job:
        try:
            wait_for((tmp_path / "waiting").exists)
            [worker] = sidecars(job.pid)
        finally:
            job.send_signal(ending)
    assert job.returncode == -ending
    wait_for(lambda: not is_alive(worker), seconds=10)
    assert statuses(tmp_path) == {0: "ok"}


def test_no_process_outlives_an_owner_that_is_killed(tmp_path):
    """The child hangs, has a child of its own, and a fork of the owner holds the pipe open."""
    script = ROOT / "tests/jobs/own_a_stubborn_child.py"
    with subprocess.Popen(
        [sys.executable, script, tmp_path / "log"], stdout=subprocess.PIPE
    ) as owner:
        fork = psutil.Process(int(owner.stdout.readline()))
        wait_for(lambda: len(descendants("sleep 600", owner.pid)) == 3)
        family = [p for p in psutil.Process(owner.pid).children(recursive=True) if p != fork]
        owner.kill()
    try:
        wait_for(lambda: not any(map(is_alive, family)), seconds=10)
    finally:
        fork.kill()


def test_the_launchers_variables_do_not_reach_the_sidecar(monkeypatch):
    theirs = [
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "WANDB_API_KEY",
    ]
    for name in [*theirs, "HF_HOME_OF_MINE", "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "0")
    environment = child_environment(["6", "7"])
    assert environment.keys().isdisjoint(theirs)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["HF_HOME_OF_MINE"]) == ("6,7", "0")
