"""Keeps a worker process running over the queue, on a thread of rank 0 or in `aptbench watch`."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from pydantic.dataclasses import dataclass
from pydantic_core import to_json

import aptbench_callback
from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import TetheredProcess, child_environment, usable_cores
from aptbench_callback.config.settings import Settings
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store.results import Checkpoint, Method

# -P keeps the working folder, where a user's `random.py` may lie, out of the import path.
COMMAND = [sys.executable, "-P", "-m", "aptbench_callback.sidecar"]
# This many results earn a restart back, so that rare crashes never end a long run's scoring.
_SUCCESSES_A_RESTART = 10
_LOW_PRIORITY = 10
_MOST_SPARE_CORES = 16  # a GPU's host needs no more


@dataclass(frozen=True)
class Job:
    """The worker's first line of input. Each later line is the name of a snapshot to score."""

    run: Path
    attempt: int  # whose tokenizer and config to use
    settings: Settings
    max_context: int
    devices: list[str] | None  # None: the first visible GPU, if there is one
    writes_probes: bool = False  # for the leak check, before it says that it is ready
    only_check: bool = False  # whether to end once the live model has been checked


class Event(BaseModel):
    """A line of the worker's output."""

    kind: Literal["ready", "refused", "progress", "warning", "scored", "failed", "broken"]
    message: str = ""
    method: Method | None = None
    asleep: bool = False  # whether it has freed the GPUs, and so may stay beside training


class Supervisor:
    """Does its work in `tick`, which never waits for an evaluation."""

    def __init__(self, job: Job, queue: SnapshotQueue, *, in_training: bool = False) -> None:
        self._job, self._settings, self._queue = job, job.settings.sidecar, queue
        self._in_training = in_training
        self._beside_training = in_training and not job.settings.blocks
        self._worker: _Worker | None = None
        self._current: Checkpoint | None = None
        self._failures = 0.0
        self._warnings: set[str] = set()  # each new worker repeats those of its start
        self._first_event: Event | None = None  # ready, refused or broken
        self.ready: Event | None = None  # the first "ready"
        self.gave_up: str | None = None
        self._crashed = False

    def wait_until_ready(self, patience_s: float) -> None:
        """Logs what the worker plans to score, or raises its refusal of the settings."""
        logger.info(
            f"Waiting up to {patience_s:g} s for the sidecar to check the model and prepare the "
            f"items. Its log is {self._job.run}/logs/sidecar.log."
        )
        deadline = time.monotonic() + patience_s
        try:
            while not self._first_event and time.monotonic() < deadline:
                self._poll_worker()
                time.sleep(0.05)
            if self._first_event and self._first_event.kind == "refused":
                raise UsageError(self._first_event.message)
        except BaseException:
            self.close()
            raise
        if not self._queue.scoring:
            self.close()
        if not self.ready:
            cause = self._first_event.message if self._first_event else "It is still starting."
            logger.warning(f"The sidecar has not checked the model and the settings. {cause}")

    def tick(self, *, training_waits: bool = False) -> None:
        if self._queue.scoring:
            self._poll_worker()
        else:
            self.close()
        self._queue.tick()
        if self._worker and not self._current:
            # Even before it is ready, so that a newer snapshot does not overtake this one.
            self._current = self._queue.next_to_score()
            self._send_current()
        if self._worker:
            yields = self._beside_training and not training_waits
            self._worker.set_priority(_LOW_PRIORITY if yields else 0)

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None

    def _send_current(self) -> None:
        if self._current and self._worker and self._worker.ready:
            self._worker.send(self._current.name)

    def _poll_worker(self) -> None:
        # In training, a passing fault must not use up all restarts between two snapshots.
        early = self._crashed and self._in_training and not self._queue.has_whole_snapshots
        if self._worker is None and not self.gave_up and not early:
            self._crashed = False
            try:
                job = replace(self._job, only_check=not self._queue.scoring)
                self._worker = _Worker(job, self._beside_training)
            except OSError as error:
                message = f"The sidecar did not start: {describe(error)}"
                self._current = self._current or self._queue.next_to_score()
                self._handle(Event(kind="broken", message=message))
        for event in self._worker.poll(self._queue.timeout_s) if self._worker else []:
            if event.kind not in ("progress", "warning"):
                self._handle(event)
            elif event.kind == "warning" and event.message not in self._warnings:
                self._warnings.add(event.message)
                logger.warning(event.message)

    def _handle(self, event: Event) -> None:
        self._first_event = self._first_event or event
        if event.kind == "ready":
            if event.message and not self.ready:
                logger.info(event.message)
            self.ready = self.ready or event
            self._send_current()
            return
        if event.kind in ("broken", "refused"):
            self.close()
            self._failures, self._crashed = self._failures + 1, True
            if event.kind == "refused":
                self.gave_up = event.message
            elif self._failures > self._settings.restarts:
                self.gave_up = (
                    f"Scoring has stopped after {self._settings.restarts} restarts "
                    f"(sidecar.restarts). {event.message}"
                )
        elif self._settings.share and not event.asleep:
            self.close()  # an exit gives the GPU's memory back; training waits until then
        if event.kind == "scored":
            self._failures = max(0, self._failures - 1 / _SUCCESSES_A_RESTART)
        if self._current:
            failure = Unscored("failed", event.message)
            self._queue.post(self._current, "scored" if event.kind == "scored" else failure)
        self._current = None


class _Worker(TetheredProcess):
    """A handle on one worker process, which never waits for it."""

    def __init__(self, job: Job, beside_training: bool) -> None:
        environment = child_environment(job.devices)
        if beside_training:  # otherwise torch takes every core
            cores = min(max(1, usable_cores() // 2), _MOST_SPARE_CORES)
            environment.setdefault("OMP_NUM_THREADS", str(cores))
        # A training script may have found this package through its own sys.path.
        home = str(Path(aptbench_callback.__file__).parents[1])
        if not home.endswith("-packages"):
            paths = [*filter(None, [environment.get("PYTHONPATH")]), home]
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        super().__init__(COMMAND, environment, job.run / "logs" / "sidecar.log", piped=True)
        assert self.process.stdin and self.process.stdout
        self._commands, self._events = self.process.stdin, self.process.stdout
        os.set_blocking(self._events.fileno(), False)
        self._unread, self._priority = b"", 0
        self.ready = False
        self.send(to_json(job).decode())

    def send(self, line: str) -> None:
        self._busy_since: float | None = time.monotonic()
        with suppress(BrokenPipeError):  # the next poll finds that it has ended
            self._commands.write(line.encode() + b"\n")

    def poll(self, timeout_s: float) -> list[Event]:
        """What it has said since the last call. Its death or silence is a `broken` event."""
        alive = self.alive
        *lines, self._unread = (self._unread + (self._events.read() or b"")).split(b"\n")
        events = []
        for line in lines:
            with suppress(ValidationError):  # something printed while the interpreter started
                events.append(Event.model_validate_json(line))
        for event in events:
            if event.kind == "failed":
                self.mark()
            if event.kind == "scored" and self._priority:
                self._priority = -1  # to set it again, since vLLM may have started meanwhile
            self.ready |= event.kind == "ready"
            if event.kind != "warning":
                self._busy_since = time.monotonic() if event.kind == "progress" else None
        if events:
            return events
        if not alive:
            return [Event(kind="broken", message=f"The sidecar ended. {self.last_errors()}")]
        if self._busy_since and time.monotonic() - self._busy_since > timeout_s:
            hung = f"The sidecar hung: no progress in {timeout_s:g} s (sidecar.timeout_s)."
            return [Event(kind="broken", message=hung)]
        return []

    def set_priority(self, niceness: int) -> None:
        """Linux weighs whole sessions (autogroups), or else processes.

        Anyone may raise a session's priority again. Raising a process's takes privileges.
        """
        if niceness == self._priority:
            return
        self._priority, groups = niceness, {self.process.pid}
        with suppress(OSError):
            groups |= {os.getpgid(process.pid) for process in self.descendants()}
        for group in groups:
            with suppress(OSError):
                os.setpriority(os.PRIO_PGRP, group, niceness)
            with suppress(OSError):
                time.sleep(0.11)  # the kernel takes one such write in a tenth of a second
                Path(f"/proc/{group}/autogroup").write_text(str(niceness))
