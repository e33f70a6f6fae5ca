"""What a tracker is."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from aptbench_callback.base.files import write_atomically
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder


@dataclass(frozen=True)
class TrackerContext:
    run: RunFolder
    reports_to: Collection[str] = ()  # the trackers that Trainer itself logs to
    tensorboard: Path | None = None
    wait_at_end_s: float | None = None  # in place of what training can spare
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


def own_run_id(run: RunFolder) -> str:
    """What lets a restarted `watch` find the tracker's run that it began."""
    kept = run.path / "published" / "watch-id"
    if not kept.is_file():
        write_atomically(kept, uuid.uuid4().hex[:12])
    return kept.read_text()


def own_run_name(run: RunFolder) -> str:
    return f"{run.path.parent.name if run.path.name == 'aptbench' else run.path.name}-aptbench"
