"""The machines hold as the code stands, and find each known fault when its fix is undone."""

import os
import shutil
from contextlib import suppress
from unittest import mock

import pytest
import state_machines
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from state_machines import CLOCK, Training, Watching

from aptbench_callback.evaluation.saved_model import CheckpointReader
from aptbench_callback.sidecar import checkpoint_folder, queue
from aptbench_callback.sidecar.checkpoint_folder import CheckpointFolder, Stager
from aptbench_callback.store import lock, run_folder
from aptbench_callback.store.lineage import find_parent
from aptbench_callback.store.results import series_name
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training.schedule import SnapshotSchedule

EXAMPLES = int(os.environ.get("APTBENCH_TEST_TRIALS", 40))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for module in (queue, lock, checkpoint_folder):
        monkeypatch.setattr(module, "time", CLOCK)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr(run_folder, "versions", dict)
    monkeypatch.setattr(Snapshot, "remove", lambda self: shutil.rmtree(self.path, True))


def explore(machine, examples):
    limits = {"max_examples": examples, "stateful_step_count": 12, "phases": [Phase.generate]}
    quiet = {"suppress_health_check": list(HealthCheck), "report_multiple_bugs": False}
    run_state_machine_as_test(machine, settings=settings(**limits, **quiet))


@pytest.mark.slow
@pytest.mark.parametrize("machine", [Training, Watching])
def test_the_invariants_hold(machine):
    explore(machine, EXAMPLES)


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


def a_checkpoint_is_known_by_its_step(patch):
    patch(CheckpointReader, "weights_id", lambda self, saved: "the same")


def other_tasks_count_as_scored(patch):
    stage = Stager.stage_next
    patch(Stager, "stage_next", lambda self, method: stage(self, None))


def the_token_count_is_not_waited_for(patch):
    patch(checkpoint_folder, "_has_state", lambda folder: True)


def a_half_written_checkpoint_is_dropped_for_good(patch):
    changes = CheckpointFolder.changes

    def without_dropped(self):
        dropped = vars(self).setdefault("dropped", set())
        for step, path, outcome in changes(self):
            if step not in dropped:
                dropped.update([step] if isinstance(outcome, str) else [])
                yield step, path, outcome

    patch(CheckpointFolder, "changes", without_dropped)


def a_series_is_named_after_aptbench_alone(patch):
    patch(run_folder, "series_name", lambda *given: series_name(*given).partition("-")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "undo"),
    [
        (Training, no_second_try_at_the_last_step),
        (Training, a_second_launch_shares_the_folder),
        (Training, trials_share_a_folder),
        (Training, the_parent_is_guessed_from_noted_progress),
        (Training, the_scoring_lock_is_tried_once),
        (Watching, a_checkpoint_is_known_by_its_step),
        (Watching, other_tasks_count_as_scored),
        (Watching, the_token_count_is_not_waited_for),
        (Watching, a_half_written_checkpoint_is_dropped_for_good),
        (Watching, a_series_is_named_after_aptbench_alone),
    ],
)
def test_a_fault_is_found_when_its_fix_is_undone(machine, undo, monkeypatch):
    undo(monkeypatch.setattr)
    with pytest.raises(AssertionError):
        explore(machine, 200)
