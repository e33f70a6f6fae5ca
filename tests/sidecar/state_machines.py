"""The queue, the locks and the lineage, under any order of events. Only the scoring is a fake.

Weights are a number, which the fake scorer reads from the snapshot and stores as its score.
"""

import shutil
import tempfile
from itertools import count
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store.lineage import Origin, Progress
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import Checkpoint, Evaluation, Method
from aptbench_callback.store.run_folder import claim_folder
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.training.session import SnapshotSchedule

SETTINGS, TIMEOUT_S, ROOM = Settings(every_steps=1), 100, 3


class Clock:
    """Stands in for the `time` module."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


CLOCK = Clock()


def method(tasks="a", ladder=None):
    about = {"protocol": "fit", "window": 64, "backend": "fake", "dtype": "float32"}
    return Method(fingerprint=tasks * 16, items="builtin", ladder=ladder, **about)


def store_score(run, checkpoint, weights, how):
    scored = {"method": how, "series": run.series_for(how), "health": {"weights": weights}}
    run.write(Evaluation.of(checkpoint, status="ok", **scored))


def score_next(run, queue, fault=None):
    queue.tick(scan=True)
    if checkpoint := queue.next_to_score():
        weights = int((Snapshot.of(run.spool, checkpoint).path / "weights").read_text())
        if fault != "dies early":
            store_score(run, checkpoint, weights, method())
        queue.post(checkpoint, Unscored("failed", "It died.") if fault else "scored")
        queue.tick()
    return checkpoint


class Job:
    """A training job of two ranks. Rank 1 writes its part when it is told to."""

    numbers = count(1)

    def __init__(self, path, scores, saved=None, knows_origin=True, is_trial=False):
        self.history, origin = (
            (dict(saved[0]), saved[1]) if saved else ({0: next(self.numbers)}, None)
        )
        origin, step = origin if knows_origin else None, max(self.history)
        self.run, self.lock = claim_folder(path, origin, is_trial=is_trial)
        self.attempt = self.run.begin_attempt(SETTINGS, 64, step, origin=origin)
        self.scores, self.writing = scores, None
        self.schedule = SnapshotSchedule(SETTINGS, step, None)
        self.queue = SnapshotQueue(
            self.run, lambda result: None, scores, TIMEOUT_S, self.attempt.number
        )
        if scores != "none":
            self.queue.lock.acquire()
        self.take(last=False)

    def step(self):
        step = self.schedule.step + 1
        self.history[step] = next(self.numbers)
        if self.schedule.advance(step, None):
            self.take(last=False)
        return dict(self.history), Origin(self.attempt.launch_id, step)

    def take(self, last):
        checkpoint = Checkpoint(step=self.schedule.step, attempt=self.attempt.number)
        refusal = self.queue.refusal(ROOM, last=last)
        refusal = refusal or (self.writing and Unscored("skipped", "Still writing."))
        self.schedule.note_snapshot(exported=not refusal, last=last)
        self.queue.post(checkpoint, refusal or "due")
        if not refusal:
            self.writing = snapshot = Snapshot.of(self.run.spool, checkpoint)
            snapshot.write_manifest(
                SnapshotManifest(checkpoint=checkpoint, writers=2, pause_s=0), ""
            )
            snapshot.mark_done(0)

    def finish_writing(self):
        if snapshot := self.writing:
            snapshot.path.mkdir(parents=True, exist_ok=True)
            (snapshot.path / "weights").write_text(str(self.history[snapshot.step]))
            snapshot.mark_done(1)
        self.writing = None

    def end(self):
        """Returns whether there was room for the last snapshot."""
        self.finish_writing()
        self.queue.tick(scan=True)
        had_room = self.queue.refusal(ROOM, last=True) is None
        if self.schedule.lacks_last_snapshot:
            self.take(last=True)
        self.finish_writing()
        while score_next(self.run, self.queue):
            pass
        self.queue.close("No result came.")
        self.run.note_progress(self.attempt.number, Progress(step=self.schedule.step, ended=True))
        self.lock.release()
        return had_room

    def kill(self):
        """Its locks stay behind, in the name of another machine."""
        held = [
            role
            for role, lock in [("training", self.lock), ("scoring", self.queue.lock)]
            if lock.held
        ]
        self.lock.release(), self.queue.lock.release()
        for role in held:
            files = (self.run.path / "locks").glob(f"{role}.*")
            max(files, key=lambda file: int(file.suffix[1:])).write_text('["node-7", 1, 0]')


def scored_weights(run):
    return {e.step: e.health["weights"] for e in run.evaluations() if e.status == "ok"}


class Training(RuleBasedStateMachine):
    @initialize(scores=st.sampled_from(["newest", "none"]), watched=st.booleans())
    def begin(self, scores, watched):
        self.path = Path(tempfile.mkdtemp())
        self.saved, self.trials, self.other_scorer = [], [], Lock(self.path, "scoring")
        if watched:
            self.other_scorer.acquire()
        self.job = Job(self.path, scores)
        self.train(3, slow=False, scored=True)

    @rule(steps=st.integers(1, 3), slow=st.booleans(), scored=st.booleans())
    def train(self, steps, slow, scored):
        for _ in range(steps):
            self.saved.append(self.job.step())
            if not slow:
                self.job.finish_writing()
            if scored:
                score_next(self.job.run, self.job.queue)

    @rule(fault=st.sampled_from([None, "dies early", "dies late"]))
    def score(self, fault):
        self.job.finish_writing()
        score_next(self.job.run, self.job.queue, fault)

    @rule(seconds=st.sampled_from([6, 2 * TIMEOUT_S]))
    def wait(self, seconds):
        CLOCK.sleep(seconds)
        self.job.queue.tick()
        progress = Progress.under_way(self.job.schedule.step, 1)
        self.job.run.note_progress(self.job.attempt.number, progress)

    @rule(data=st.data(), scores=st.sampled_from(["newest", "none"]), knows=st.booleans())
    def roll_back_and_be_killed_again(self, data, scores, knows):
        self.kill_and_launch_again(data, "newest", knows)
        self.train(2, slow=False, scored=True)
        self.kill_and_launch_again(data, scores, knows)

    @rule(data=st.data(), scores=st.sampled_from(["newest", "none"]), knows=st.booleans())
    def kill_and_launch_again(self, data, scores, knows):
        self.job.kill()
        # A loop that keeps no launch id has only the newest checkpoint of each step.
        there = self.saved if knows else [*{saved[1].step: saved for saved in self.saved}.values()]
        self.job = Job(self.path, scores, data.draw(st.sampled_from([*there[::-1], None])), knows)
        assert self.job.run.path == self.path

    @rule(is_trial=st.booleans())
    def second_job(self, is_trial):
        if is_trial:  # trials follow one another, in a folder that no job holds
            job = Job(self.path / "search", "newest", is_trial=True)
            self.trials.append(job)
        else:
            job = Job(self.path, "newest")
        job.end()
        assert scored_weights(job.run) == job.history

    @precondition(lambda self: self.other_scorer.held)
    @rule()
    def the_other_scorer_ends(self):
        self.other_scorer.release()

    @invariant()
    def each_step_has_one_result_and_it_is_of_its_weights(self):
        for job in (self.job, *self.trials):
            steps = [evaluation.step for evaluation in job.run.evaluations()]
            assert len(steps) == len(set(steps))
            assert scored_weights(job.run).items() <= job.history.items()

    def teardown(self):
        try:
            self.the_last_step_is_scored_or_says_why_not()
        finally:
            self.other_scorer.release()
            shutil.rmtree(self.path)

    def the_last_step_is_scored_or_says_why_not(self):
        job, alone = self.job, not self.other_scorer.held
        had_room = job.end()
        if job.scores == "none" or not alone:
            self.other_scorer.release()
            watch = SnapshotQueue(
                job.run, lambda result: None, "all", TIMEOUT_S, job.attempt.number
            )
            assert watch.lock.acquire()
            while score_next(job.run, watch):
                pass
            watch.close()
        self.each_step_has_one_result_and_it_is_of_its_weights()
        last = {e.step: e for e in job.run.evaluations()}.get(job.schedule.step)
        assert last is not None
        assert last.status == "ok" or last.reason
        assert last.status != "skipped" or not had_room
