"""The machines hold as the code stands, and find each known fault when its fix is undone."""

import os
import shutil
from contextlib import suppress
from unittest import mock

import pytest
import state_machines
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from state_machines import CLOCK, Training

from aptbench_callback.sidecar import queue
from aptbench_callback.store import lock, run_folder
from aptbench_callback.store.lineage import find_parent
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training.session import SnapshotSchedule

EXAMPLES = int(os.environ.get("APTBENCH_TEST_TRIALS", 160))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for module in (queue, lock):
        monkeypatch.setattr(module, "time", CLOCK)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr(run_folder, "versions", dict)
    monkeypatch.setattr(Snapshot, "remove", lambda self: shutil.rmtree(self.path, True))


def explore(machine, examples):
    limits = {"max_examples": examples, "stateful_step_count": 12, "phases": [Phase.generate]}
    quiet = {"suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
    run_state_machine_as_test(machine, settings=settings(**limits, **quiet))


@pytest.mark.slow
def test_the_invariants_hold():
    explore(Training, EXAMPLES)


@pytest.mark.parametrize(
    ("owner", "call"), [(RunFolder, "result"), (RunFolder, "attempts"), (Snapshot, "remove")]
)
def test_a_file_call_that_fails_once_leaves_no_snapshot_in_hand(owner, call, tmp_path):
    job = state_machines.Job(tmp_path, "newest")
    job.finish_writing()
    job.queue.tick(scan=True)
    checkpoint = job.queue.next_to_score()
    state_machines.store_score(job.run, checkpoint, 1, state_machines.method())
    job.queue.post(checkpoint, "scored")
    with mock.patch.object(owner, call, side_effect=OSError("stale")), suppress(OSError):
        job.queue.tick()
    job.queue.tick(scan=True)
    assert job.queue.settled
    assert list(job.run.spool.iterdir()) == []
    job.end()


def test_a_ranks_reason_that_is_cut_inside_a_character_costs_only_its_step(tmp_path):
    job = state_machines.Job(tmp_path, "newest")
    (job.writing.path / "rank-1.failed").write_bytes("The disk is full: 满".encode()[:-1])
    job.writing = None
    job.step()
    job.end()
    first, second = job.run.evaluations()
    assert first.reason.startswith("The disk is full") and second.status == "ok"


def test_an_abandoned_snapshot_overtakes_none_when_another_scorer_ends(tmp_path):
    other_scorer = lock.Lock(tmp_path, "scoring")
    assert other_scorer.acquire()
    job = state_machines.Job(tmp_path, "newest")
    saved = job.step()
    job.finish_writing(), job.step(), job.finish_writing(), job.kill()
    resumed = state_machines.Job(tmp_path, "newest", saved)
    resumed.finish_writing()
    resumed.queue.tick(scan=True)
    other_scorer.release()
    resumed.end()
    assert state_machines.scored_weights(resumed.run) == resumed.history


def no_second_try_at_the_last_step(patch):
    note = SnapshotSchedule.note_snapshot
    patch(SnapshotSchedule, "note_snapshot", lambda self, **_: note(self, exported=True, last=True))


def a_second_launch_shares_the_folder(patch):
    patch(run_folder, "Lock", type("NoLock", (lock.Lock,), {"acquire": lambda self: True}))


def trials_share_a_folder(patch):
    claim = run_folder.claim_folder
    patch(state_machines, "claim_folder", lambda path, origin, is_trial: claim(path, origin))


def the_parent_is_guessed_from_noted_progress(patch):
    def guess(attempts, progress, step, origin):
        noted = {n: p.model_copy(update={"at_most": None}) for n, p in progress.items()}
        return find_parent(attempts, noted, step, None)

    patch(run_folder, "find_parent", guess)


def the_scoring_lock_is_tried_once(patch):
    class Once(lock.Lock):
        failed = False

        def acquire(self):
            self.failed = not super().acquire()
            return not self.failed

        def try_acquire(self):
            return not self.failed and super().try_acquire()

    patch(queue, "Lock", Once)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    "undo",
    [
        no_second_try_at_the_last_step,
        a_second_launch_shares_the_folder,
        trials_share_a_folder,
        the_parent_is_guessed_from_noted_progress,
        the_scoring_lock_is_tried_once,
    ],
)
def test_a_fault_is_found_when_its_fix_is_undone(undo, monkeypatch):
    undo(monkeypatch.setattr)
    with pytest.raises(AssertionError):
        explore(Training, 200)
