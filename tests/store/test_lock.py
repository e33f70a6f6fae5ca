import subprocess
import sys
import threading

import pytest
from support import wait_for

from aptbench_callback.store import lock
from aptbench_callback.store.lock import Lock

HOLD = """
import pathlib, sys, time
from aptbench_callback.store.lock import Lock
print(Lock(pathlib.Path(sys.argv[1]), "job").acquire(), flush=True)
time.sleep(100)
"""


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name, seconds in {
        "_TOUCH_EVERY_S": 0.02,
        "_EXIT_GRACE_S": 0.1,
        "_STALE_AFTER_S": 2,
    }.items():
        monkeypatch.setattr(lock, name, seconds)


def on_another_node(monkeypatch):
    monkeypatch.setattr(lock.socket, "gethostname", lambda: "node-7")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_killed_jobs_lock_does_not_block_its_requeue(elsewhere, tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"True\n"
            assert not Lock(tmp_path, "job").acquire()
        finally:
            job.kill()
    if elsewhere:
        on_another_node(monkeypatch)
    requeued = Lock(tmp_path, "job")
    assert requeued.try_acquire() is not elsewhere
    assert requeued.acquire()
    requeued.release()


def test_a_live_job_on_another_node_keeps_its_lock(tmp_path, monkeypatch):
    first = Lock(tmp_path, "job")
    assert first.acquire()
    on_another_node(monkeypatch)
    assert not Lock(tmp_path, "job").acquire()
    first.release()
    second = Lock(tmp_path, "job")
    assert second.try_acquire()
    second.release()


def test_one_of_many_gets_it_and_learns_when_it_is_taken_over(tmp_path):
    locks = [Lock(tmp_path, "job") for _ in range(8)]
    threads = [threading.Thread(target=one.try_acquire) for one in locks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    [holder] = [one for one in locks if one.held]
    (tmp_path / "locks/job.2").touch()
    wait_for(lambda: not holder.held)


@pytest.mark.parametrize("content", [b"", b'["node', b"\xff\x81\xfe", b"5"])
def test_a_damaged_lock_goes_stale(content, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_STALE_AFTER_S", 0.1)
    (tmp_path / "locks").mkdir()
    (tmp_path / "locks/job.1").write_bytes(content)
    requeued = Lock(tmp_path, "job")
    assert not requeued.try_acquire()
    assert requeued.acquire()
    requeued.release()
