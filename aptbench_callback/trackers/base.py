"""What a tracker is."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder


@dataclass(frozen=True)
class TrackerContext:
    run: RunFolder
    reports_to: Collection[str] = ()  # the trackers that Trainer itself logs to
    tensorboard: Path | None = None
    suffix: str = ""  # keeps the curves of a second callback in one process apart


class Tracker(Protocol):
    """It is made before training. After that, the training thread calls it, so it must not wait."""

    name: str

    def __init__(self, context: TrackerContext) -> None: ...

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        """`earlier` results are those of the launches that this one resumes."""

    def alert(self, reason: str) -> None:
        """A stop rule has fired."""
        return

    def advance(self, step: int) -> None:
        """Called after each step. If it raises, it is called again a minute later."""
        return

    def close(self) -> None:
        return
