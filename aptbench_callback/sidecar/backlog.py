"""Decides what becomes of each snapshot in the spool."""

import time
from collections.abc import Callable
from typing import Literal

from aptbench_callback.store.lineage import rolled_back
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, snapshots


class Backlog:
    """With `keep_all`, every snapshot waits its turn, and one that fails stays for another try.

    Otherwise only the newest waits, beside the starting weights, so the spool stays bounded.
    """

    def __init__(
        self, run: RunFolder, report: Callable[[Evaluation], None], timeout_s: float, keep_all: bool
    ) -> None:
        self._run, self._report = run, report
        self._timeout_s, self._keep_all = timeout_s, keep_all
        self._settled: set[Snapshot] = set()
        self._whole: set[Snapshot] = set()
        self._first_seen: dict[Snapshot, float] = {}
        self.being_written = False

    def waiting(self, current: Snapshot | None) -> list[Snapshot]:
        """The whole snapshots still to be scored, in step order. Clears away the others."""
        self.being_written = False
        found = []
        for snapshot in snapshots(self._run.spool):
            if snapshot in self._settled:
                if not (self._keep_all and snapshot in self._whole):
                    snapshot.remove()  # a slow rank may have written here since
            elif snapshot != current and (snapshot in self._whole or self._admit(snapshot)):
                found.append(snapshot)
        if not self._keep_all:
            for snapshot in found[:-1]:
                if snapshot.step:
                    reason = "Scoring is slower than training, and a newer snapshot was waiting."
                    self.give_up(snapshot, "skipped", reason)
        return [snapshot for snapshot in found if snapshot not in self._settled]

    def is_wanted(self, snapshot: Snapshot) -> bool:
        """Not if it was scored or rolled back, and it is removed then.

        An export is scored even so: a later resume can bring its branch back.
        """
        scored = any(e.name == snapshot.path.name and e.status == "ok" for e in self._run.stored())
        if scored or (not self._keep_all and self._is_rolled_back(snapshot)):
            self.discard(snapshot)
            return False
        return True

    def scored(self, snapshot: Snapshot) -> None:
        self.discard(snapshot)
        if not self._is_rolled_back(snapshot):
            self._report(next(e for e in self._run.stored() if e.name == snapshot.path.name))

    def give_up(
        self, snapshot: Snapshot, status: Literal["failed", "skipped"], reason: str
    ) -> None:
        if snapshot in self._settled:
            return
        checkpoint = snapshot.checkpoint()
        self._settled.add(snapshot)
        if not (self._keep_all and snapshot in self._whole):
            snapshot.remove()
        self._report(Evaluation.of(checkpoint, status=status, reason=reason))

    def discard(self, snapshot: Snapshot) -> None:
        self._settled.add(snapshot)
        self._whole.discard(snapshot)
        snapshot.remove()

    def _is_rolled_back(self, snapshot: Snapshot) -> bool:
        return rolled_back(self._run.attempts(), snapshot.attempt, snapshot.step)

    def _admit(self, snapshot: Snapshot) -> bool:
        if snapshot not in self._first_seen and not self.is_wanted(snapshot):
            return False
        first_seen = self._first_seen.setdefault(snapshot, time.monotonic())
        ended = snapshot.has_ended()
        if failure := snapshot.failure():
            self.give_up(snapshot, "failed", failure)
        elif ended:
            self._whole.add(snapshot)
        elif (training := self._run.last_training()) and training.number > snapshot.attempt:
            reason = "The snapshot is torn: the job ended while it was being written."
            self.give_up(snapshot, "failed", reason)
        elif time.monotonic() - first_seen > self._timeout_s:
            reason = f"The snapshot is torn: a rank had not written it in {self._timeout_s:g} s."
            self.give_up(snapshot, "failed", reason)
        else:
            self.being_written = True
        return snapshot in self._whole
