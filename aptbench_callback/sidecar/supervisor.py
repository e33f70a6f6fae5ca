"""Keeps a worker running over the spool, whether on a thread of rank 0 or in `aptbench watch`."""

import time
from collections.abc import Callable
from logging import INFO, WARNING

from filelock import BaseFileLock, FileLock, Timeout

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import SidecarSettings
from aptbench_callback.sidecar.backlog import Backlog
from aptbench_callback.sidecar.child import Child
from aptbench_callback.sidecar.messages import Event, Job
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot

# The data loaders of a killed job hold its lock for a few seconds more.
_LOCK_WAIT_S = 10
# This many results earn a restart back, so that rare crashes never end a long run's scoring.
_SUCCESSES_A_RESTART = 10


class SpoolTakenError(UsageError):
    pass


def lock_spool(run: RunFolder) -> BaseFileLock:
    """Two sidecars on one spool would remove each other's work."""
    lock = FileLock(run.path / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=_LOCK_WAIT_S)
    except Timeout as error:
        raise SpoolTakenError(f"Another job is scoring {run.path}.") from error
    return lock


class Supervisor:
    """Does its work in `tick`, which never waits for an evaluation."""

    def __init__(
        self,
        run: RunFolder,
        job: Job,
        settings: SidecarSettings,
        report: Callable[[Evaluation], None],
        *,
        keep_all: bool,
    ) -> None:
        self._run, self._job, self._settings, self._keep_all = run, job, settings, keep_all
        self.backlog = Backlog(run, report, settings.timeout_s, keep_all)
        self._child: Child | None = None
        self._current: Snapshot | None = None
        self._failures = 0.0
        self._first_word: Event | None = None  # ready, refused or broken
        self._introduced = False
        self.gave_up: str | None = None
        self.idle = False

    def wait_until_ready(self, patience_s: float) -> None:
        """Logs what the worker plans to score, or raises its refusal of the settings."""
        deadline = time.monotonic() + patience_s
        try:
            while not self._first_word and time.monotonic() < deadline:
                self._tick_worker()
                time.sleep(0.05)
            if self._first_word and self._first_word.kind == "refused":
                raise UsageError(self._first_word.message)
        except BaseException:
            self.close()
            raise
        if not self._introduced:
            cause = self._first_word.message if self._first_word else "It is still starting."
            logger.warning(f"The sidecar has not checked the model and the settings. {cause}")

    def _tick_worker(self) -> None:
        if self._child is None and not self.gave_up:
            try:
                log = self._run.logs / "sidecar.log"
                self._child = Child(self._job, log, self._settings.timeout_s)
            except OSError as error:
                self._on(
                    Event(kind="broken", message=f"The sidecar did not start: {describe(error)}")
                )
        for event in self._child.poll() if self._child else []:
            self._on(event)

    def tick(self) -> None:
        self._tick_worker()
        waiting = self.backlog.waiting(self._current)
        if self.gave_up and not self._keep_all:
            for snapshot in waiting:
                self.backlog.give_up(snapshot, "failed", self.gave_up)
        elif waiting and self._child and not self._current and self.backlog.is_wanted(waiting[0]):
            # Even before it is ready, so that a newer snapshot does not displace this one.
            self._current = waiting[0]
            if self._child.ready:
                self._child.send(self._current.path.name)
        self.idle = not (waiting or self._current)

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _on(self, event: Event) -> None:
        if event.kind == "progress":
            return
        self._first_word = self._first_word or event
        if event.kind == "ready":
            if not self._introduced:
                self._introduced = True
                for level, line in [(INFO, event.message), *((WARNING, w) for w in event.warnings)]:
                    if line:
                        logger.log(level, line)
            if self._current and self._child:
                self._child.send(self._current.path.name)
            return
        if event.kind in ("broken", "refused"):
            self.close()
            self._failures += 1
            if event.kind == "refused":
                self.gave_up = event.message
            elif self._failures > self._settings.restarts:
                self.gave_up = (
                    f"Scoring has stopped after {self._settings.restarts} restarts "
                    f"(sidecar.restarts). {event.message}"
                )
        elif self._settings.share:
            self.close()  # only an exit gives all GPU memory back; training waits until then
        snapshot, self._current = self._current, None
        if snapshot and event.kind == "scored":
            self._failures = max(0, self._failures - 1 / _SUCCESSES_A_RESTART)
            self.backlog.scored(snapshot)
        elif snapshot:
            self.backlog.give_up(snapshot, "failed", event.message)
