"""Rank 0's background thread: it drives the sidecar, and does all the waiting on files."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.sidecar.supervisor import Supervisor
from aptbench_callback.store.lineage import rolled_back
from aptbench_callback.store.results import Checkpoint, Evaluation, Progress
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, snapshots
from aptbench_callback.store.training_log import LogRow, append_log

_BUSY_POLL_S, _IDLE_POLL_S, _SLOW_CHORES_S = 0.05, 1.0, 5.0
_LONGEST_TICK_S = 60
_MOST_UNWRITTEN_LOG_ROWS = 100_000


class Collector:
    """Without a supervisor, it picks up the results of an `aptbench watch` elsewhere.

    Once it has started, nothing that the training thread calls here touches a file.
    """

    def __init__(
        self, run: RunFolder, attempt: int, timeout_s: float, is_training: Callable[[], bool]
    ) -> None:
        self._run, self._attempt = run, attempt
        self._timeout_s, self._is_training = timeout_s, is_training
        self.results: SimpleQueue[Evaluation] = SimpleQueue()
        self.log_rows: deque[LogRow] = deque(maxlen=_MOST_UNWRITTEN_LOG_ROWS)
        self.supervisor: Supervisor | None = None
        self.on_exit: Callable[[], None] = lambda: None
        self.step = self._noted_step = 0
        self.ended = False
        self.free_bytes = 0
        self._in_spool: set[str] = set()
        self._expected: dict[str, Checkpoint] = {}
        self._reported = {(e.name, e.status) for e in run.stored()}
        self._abandoned: SimpleQueue[Snapshot] = SimpleQueue()
        self._unwritten: list[Evaluation] = []
        self._why_unscored: str | None = None
        self._chores_at = self._ticked_at = self._moved_at = 0.0
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="aptbench-collector", daemon=True)
        self._look_at_disk()

    def start(self) -> None:
        self._ticked_at = time.monotonic()
        self._thread.start()

    @property
    def stopped(self) -> str | None:
        """Why a snapshot taken now would not be scored."""
        if not self._is_working():
            return "The run folder cannot be used."
        return self.supervisor.gave_up if self.supervisor else None

    @property
    def held(self) -> int:
        """Snapshots in the spool, or on their way there."""
        return len(self._in_spool | set(self._expected.copy()))

    @property
    def busy(self) -> bool:
        if not self.supervisor or not self._is_working():
            return False
        return bool(self._expected) or not self.supervisor.idle

    def expect(self, checkpoint: Checkpoint) -> None:
        self._moved_at = time.monotonic()
        self._expected[checkpoint.name] = checkpoint
        self._wake.set()

    def record(self, unscored: Evaluation) -> None:
        """For a step that will have no snapshot, or no whole one."""
        self._abandoned.put(Snapshot.of(self._run.spool, unscored))
        self.report(unscored)
        self._wake.set()

    def report(self, evaluation: Evaluation) -> None:
        if (evaluation.name, evaluation.status) not in self._reported:
            self._reported.add((evaluation.name, evaluation.status))
            if evaluation.status != "ok":  # the worker has stored the others
                self._unwritten.append(evaluation)
            self.results.put(evaluation)
        self._expected.pop(evaluation.name, None)

    def close(self, why_unscored: str | None = None) -> None:
        """Given a reason, records it for the snapshots that still wait, which stay in the spool."""
        self._why_unscored = why_unscored
        self._closing.set()
        self._wake.set()
        self._thread.join(_LONGEST_TICK_S)

    def _is_working(self) -> bool:
        """Not while the file system fails or does not answer, once that has lasted."""
        silence = time.monotonic() - self._ticked_at
        return self._thread.is_alive() and silence < max(self._timeout_s, _LONGEST_TICK_S)

    def _work(self) -> None:
        while not self._closing.is_set() and self._is_training():
            self._wake.clear()
            hurry = self._try(self._tick) and self.busy
            self._wake.wait(_BUSY_POLL_S if hurry else _IDLE_POLL_S)
        if self.supervisor:
            self.supervisor.close()
        self._try(self._wind_up)
        self._try(self.on_exit)

    def _try(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            message = f"Cannot use {self._run.path}, and training goes on: {describe(error)}"
            warn_once(message, cause=f"{self._run.path} {type(error)}")
            return False
        self._ticked_at = time.monotonic()
        return True

    def _tick(self) -> None:
        self._write_log()  # first, since the review of a snapshot reads it
        self._remove_abandoned()
        if self.supervisor:
            self.supervisor.tick()
            self._give_up_on_lost(self.supervisor)
        if time.monotonic() - self._chores_at > _SLOW_CHORES_S:
            self._chores_at = time.monotonic()
            self._note_progress()
            if not self.supervisor:
                self._pick_up()
        self._write_unwritten()
        self._look_at_disk()

    def _wind_up(self) -> None:
        self._write_log()
        self._remove_abandoned()
        self._pick_up()
        if self._why_unscored and self.supervisor:
            self._fail_expected(self._why_unscored)
        self._write_unwritten()
        self._note_progress()

    def _give_up_on_lost(self, supervisor: Supervisor) -> None:
        """A snapshot that someone deleted, say, must not keep training waiting for ever."""
        if not supervisor.idle or supervisor.backlog.being_written:
            self._moved_at = time.monotonic()
        elif self._expected and time.monotonic() - self._moved_at > self._timeout_s:
            self._pick_up()
            self._fail_expected("The snapshot is not in the spool.")

    def _fail_expected(self, reason: str) -> None:
        for checkpoint in list(self._expected.values()):
            self.report(Evaluation.of(checkpoint, status="failed", reason=reason))

    def _remove_abandoned(self) -> None:
        while not self._abandoned.empty():
            snapshot = self._abandoned.get()
            if self.supervisor:
                self.supervisor.backlog.discard(snapshot)
            else:
                snapshot.remove()

    def _pick_up(self) -> None:
        attempts = self._run.attempts()
        for evaluation in self._run.stored():
            if not rolled_back(attempts, evaluation.attempt, evaluation.step):
                self.report(evaluation)

    def _note_progress(self) -> None:
        if (step := self.step) != self._noted_step or self.ended:
            with suppress(OSError):
                self._run.note_progress(self._attempt, Progress(step=step, ended=self.ended))
                self._noted_step = step

    def _write_log(self) -> None:
        if rows := [self.log_rows.popleft() for _ in range(len(self.log_rows))]:
            with suppress(OSError):
                append_log(self._run, self._attempt, rows)

    def _write_unwritten(self) -> None:
        with suppress(OSError):  # a full disk may have room again at the next tick
            while self._unwritten:
                self._run.write(self._unwritten[0])
                del self._unwritten[0]

    def _look_at_disk(self) -> None:
        self._run.spool.mkdir(exist_ok=True)
        self._in_spool = {snapshot.path.name for snapshot in snapshots(self._run.spool)}
        self.free_bytes = shutil.disk_usage(self._run.spool).free
