"""Hands results to every tracker, and keeps a tracker's faults out of training."""

import time
from collections.abc import Callable

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.store.results import Evaluation
from aptbench_callback.trackers.base import Tracker, TrackerContext
from aptbench_callback.trackers.console import ConsoleTracker
from aptbench_callback.trackers.metrics import NewPoints
from aptbench_callback.trackers.mlflow import MlflowTracker
from aptbench_callback.trackers.tensorboard import TensorBoardTracker
from aptbench_callback.trackers.wandb.tracker import WandbTracker

TRACKERS: tuple[type[Tracker], ...] = (
    ConsoleTracker,
    WandbTracker,
    TensorBoardTracker,
    MlflowTracker,
)
_RETRY_AFTER_S = 60


class Trackers:
    def __init__(self, context: TrackerContext) -> None:
        self._run, self._new_points = context.run, NewPoints()
        self._retry_at = {kind(context): 0.0 for kind in TRACKERS}

    def add(
        self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool = False
    ) -> None:
        new = self._new_points.of(evaluation)
        self._call(lambda tracker: tracker.add(new, health, earlier=earlier))

    def alert(self, reason: str) -> None:
        self._call(lambda tracker: tracker.alert(reason))

    def advance(self, step: int) -> None:
        now = time.monotonic()
        self._call(
            lambda tracker: tracker.advance(step) if now >= self._retry_at[tracker] else None
        )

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
