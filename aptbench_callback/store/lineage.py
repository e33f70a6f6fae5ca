"""The launches of a job, and which of them led to the weights that it has now."""

import sys
from bisect import bisect
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any, NamedTuple

from pydantic import Field

from aptbench_callback.base.files import Stored

Schedule = dict[str, str]  # the settings that decide the learning rate at each step


class Attempt(Stored):
    """One launch of the job, or of a command that adds results."""

    format: int = 3  # adds `never_trained`
    number: int
    start_step: int | None  # where training started; none for a command
    parent: int | None = None  # the attempt whose checkpoint it resumed
    parent_step: int | None = None  # the parent's last step that counts, if before `start_step`
    stamps: bool = False  # whether each checkpoint that it writes holds its `Origin`
    window: int
    settings: dict[str, Any]  # empty where its file is lost
    schedule: Schedule | None = None
    versions: dict[str, str]
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    never_trained: bool = False  # an earlier launch still ran, and has taken the folder back

    def is_launch(self, launch_id: str) -> bool:
        is_lost = not self.settings and launch_id.startswith(f"{self.number}-")
        return is_lost or launch_id == self.launch_id

    @property
    def launch_id(self) -> str:
        return f"{self.number}-{self.started:%Y%m%dT%H%M%S.%f}"


class Progress(Stored):
    """How far a training attempt has come. It is noted every few seconds."""

    step: int
    at_most: int | None = None  # how far it may have come by now; none once it has closed
    ended: bool = False

    @classmethod
    def under_way(cls, step: int, steps_since_last_note: int) -> "Progress":
        return cls(step=step, at_most=step + max(100, 10 * steps_since_last_note))


class Origin(NamedTuple):
    """What a checkpoint says of itself: the launch that trained it, and up to which step."""

    launch_id: str
    step: int


def find_parent(
    attempts: Sequence[Attempt], progress: Mapping[int, Progress], step: int, origin: Origin | None
) -> tuple[int | None, int]:
    """The attempt that a start at `step` resumes, and the last of its steps that led there."""
    if origin:
        writer = next((a.number for a in attempts if a.is_launch(origin.launch_id)), None)
        return writer, min(origin.step, step)
    reached = {
        a.number: max(progress[a.number].step, a.start_step)
        for a in attempts
        if a.start_step is not None and a.start_step < step  # one that began there did not write it
    }
    if not reached:
        return None, step
    # The latest to pass that step, so a launch from scratch by mistake hides nothing for good.
    parent = max(reached, key=lambda number: (min(reached[number], step), number))
    # One that was killed just short of it may have written the checkpoint instead, unless the
    # parent has certainly written over that since.
    rivals = [n for n in reached if n != parent and (progress[n].at_most or 0) >= step]
    rivals = [n for n in rivals if n > parent or reached[parent] < step]
    if rivals and reached[parent] < step and (progress[parent].at_most or 0) < step:
        parent = rivals.pop()
    own = ancestry(attempts, parent, step)
    for rival in rivals:  # only what both branches share is certain
        theirs = ancestry(attempts, rival, step)
        own = {
            number: min(last, theirs[number]) for number, last in own.items() if number in theirs
        }
    return next(iter(own.items()), (None, step))


class Lineage:
    """The attempts that led to the weights that training has now."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        starts = {a.number: a.start_step for a in attempts if a.start_step is not None}
        trained = [a.number for a in attempts if a.number in starts and not a.never_trained]
        history = ancestry(attempts, max(trained, default=None), sys.maxsize)
        self._last_steps = dict.fromkeys(starts, -1) | history
        # From each ancestor on: the last step that none of them has trained anew.
        self._ancestors = [*reversed(history)]
        kept = accumulate((starts[n] or -1 for n in history), min, initial=sys.maxsize)
        self._kept = [*kept][::-1]

    def rolled_back(self, attempt: int, step: int) -> bool:
        """Whether training has since left those weights behind on another branch."""
        # A command's result stands unless a later launch has trained that step anew.
        return step > self._last_steps.get(attempt, self._kept[bisect(self._ancestors, attempt)])


def rolled_back(attempts: Sequence[Attempt], attempt: int, step: int) -> bool:
    """For one question. Many take a `Lineage`."""
    return Lineage(attempts).rolled_back(attempt, step)


def ancestry(attempts: Sequence[Attempt], number: int | None, step: int) -> dict[int, int]:
    """That attempt and its ancestors, each with its last step that leads to `step`."""
    by_number, history = {attempt.number: attempt for attempt in attempts}, {}
    while link := by_number.get(number or 0):
        history[link.number] = step
        if not link.start_step:  # a start at 0 has new weights
            break
        step = min(step, link.start_step if link.parent_step is None else link.parent_step)
        number = link.parent
    return history
