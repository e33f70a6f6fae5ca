"""A handle on one worker process, which never waits for it."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

import aptbench_callback
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.sidecar.messages import Event, Job

# -P keeps the working folder, where a user's `random.py` may lie, out of the import path.
COMMAND = [sys.executable, "-P", "-m", "aptbench_callback.sidecar"]


class Child:
    def __init__(self, job: Job, log: Path, timeout_s: float) -> None:
        environment = child_environment(job.devices)
        # A training script may have found this package through its own sys.path.
        home = str(Path(aptbench_callback.__file__).parents[1])
        if not home.endswith("-packages"):
            paths = [*filter(None, [environment.get("PYTHONPATH")]), home]
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        self._tethered = TetheredProcess(COMMAND, environment, log, piped=True)
        process = self._tethered.process
        assert process.stdin and process.stdout
        self._commands, self._events = process.stdin, process.stdout
        os.set_blocking(self._events.fileno(), False)
        self._timeout_s, self._unread = timeout_s, b""
        self.ready = False
        self.send(job.model_dump_json())

    def send(self, line: str) -> None:
        self._busy_since: float | None = time.monotonic()
        with suppress(BrokenPipeError):  # the next poll finds that it has ended
            self._commands.write(line.encode() + b"\n")

    def poll(self) -> list[Event]:
        """What it has said since the last call. Its death or silence is a `broken` event."""
        alive = self._tethered.alive
        *lines, self._unread = (self._unread + (self._events.read() or b"")).split(b"\n")
        events = []
        for line in lines:
            with suppress(ValidationError):  # something printed while the interpreter started
                events.append(Event.model_validate_json(line))
        for event in events:
            if event.kind == "failed":
                self._tethered.mark()
            self.ready |= event.kind == "ready"
            self._busy_since = time.monotonic() if event.kind == "progress" else None
        if events:
            return events
        if not alive:
            return [
                Event(kind="broken", message=f"The sidecar ended. {self._tethered.last_words()}")
            ]
        if self._busy_since and time.monotonic() - self._busy_since > self._timeout_s:
            hung = f"The sidecar hung: no progress in {self._timeout_s:g} s (sidecar.timeout_s)."
            return [Event(kind="broken", message=hung)]
        return []

    def stop(self) -> None:
        self._tethered.stop()
