"""Hands results to every tracker, and keeps a tracker's faults out of training."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from aptbench_callback.base.entry_points import installed
from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Evaluation
from aptbench_callback.trackers.base import (
    NewPoints,
    Tracker,
    TrackerContext,
    deserves_a_chart,
    to_row,
)
from aptbench_callback.trackers.console import ConsoleTracker
from aptbench_callback.trackers.mlflow import MlflowTracker
from aptbench_callback.trackers.wandb import WandbTracker

_RETRY_AFTER_S, _WAIT_AT_END_S = 60, 10


class Trackers:
    def __init__(self, context: TrackerContext) -> None:
        self._run, self._new_points = context.run, NewPoints()
        trackers = [ConsoleTracker(context), WandbTracker(context), MlflowTracker(context)]
        if context.tensorboard:
            folder = context.tensorboard / f"aptbench{context.suffix}"
            trackers.append(_Threaded("TensorBoard", partial(_TensorBoard, folder), context))
        if (settings := context.settings) and settings.extensions:
            for name, entry in installed("trackers").items():
                if name in settings.extensions:
                    trackers.append(_Threaded(name, partial(_load, entry, settings), context))
        self._retry_at = dict.fromkeys(trackers, 0.0)

    def add(
        self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool = False
    ) -> None:
        new = self._new_points.of(evaluation)
        self._call(lambda tracker: tracker.add(new, health, earlier=earlier))

    def alert(self, reason: str) -> None:
        self._call(lambda tracker: tracker.alert(reason))

    def advance(self, step: int) -> None:
        due = [tracker for tracker, at in self._retry_at.items() if time.monotonic() >= at]
        self._call(lambda tracker: tracker.advance(step) if tracker in due else None)

    def close(self) -> None:
        self._call(lambda tracker: tracker.close())

    def _call(self, action: Callable[[Tracker], None]) -> None:
        for tracker in self._retry_at:
            try:
                action(tracker)
            except Exception as error:
                self._retry_at[tracker] = time.monotonic() + _RETRY_AFTER_S
                warn_once(
                    f"Logging to {tracker.name} failed, and training goes on: {describe(error)}. "
                    f"Every result is still in {self._run.path} (see `aptbench sync`).",
                    cause=f"{self._run.path} {tracker.name}",
                )


class _Threaded(Tracker):
    """Opens a log, and writes to it, on a thread of its own, since it may be slow."""

    def __init__(self, name: str, open_log: Callable[[], Any], context: TrackerContext) -> None:
        self.name, self._open_log, self._context = name, open_log, context
        self._queue: SimpleQueue[tuple[Evaluation, dict[str, float]] | None] = SimpleQueue()
        self._writing: Future[None] | None = None

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        self._queue.put((evaluation, health))
        self._writing = self._writing or in_background(self._write)

    def close(self) -> None:
        if self._writing:
            self._queue.put(None)
            if wait([self._writing], self._context.wait_at_end_s or _WAIT_AT_END_S).not_done:
                warn_once(f"{self.name} does not answer, and may lack the last results.")

    def _write(self) -> None:
        try:
            with closing(self._open_log()) as log:
                while result := self._queue.get():
                    log.log(result[0].step, to_row(*result))
        except (Exception, SystemExit) as error:
            warn_once(f"Logging to {self.name} failed, and training goes on: {describe(error)}")


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Each launch writes the whole run again, and so hides what was rolled back.
        self._writer = SummaryWriter(str(folder), purge_step=0)
        self.close = self._writer.close

    def log(self, step: int, row: dict[str, float]) -> None:
        for name in filter(deserves_a_chart, row):
            self._writer.add_scalar(name, row[name], step)
        self._writer.flush()


def _load(entry: EntryPoint, settings: Settings) -> Any:
    return entry.load()(settings.options(entry.name))
