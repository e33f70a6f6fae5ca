"""The one owner of each snapshot's state. Nothing else records a skip or a failure.

  due ──▶ writing ──▶ waiting ──▶ scoring ──▶ scored
   │         │           │           │
   ▼         ▼           ▼           ▼
refused    torn      overtaken     error       each is stored as skipped or failed, with a reason
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from aptbench_callback.store.lineage import Lineage
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, SnapshotManifest, snapshots

# "newest" keeps the spool small, beside training. Under "all", a failure stays for another try.
Scores = Literal["newest", "all", "none"]
_SCAN_EVERY_S = 5.0


class Unscored(NamedTuple):
    status: Literal["failed", "skipped"]
    reason: str


Change = Literal["due", "scored"] | Unscored
_OVERTAKEN = Unscored(
    "skipped", "Scoring is slower than training, and a newer snapshot was waiting."
)
_LEFT_FOR_WATCH = Unscored("skipped", "An earlier launch exported it. `aptbench watch` scores it.")


@dataclass
class _Entry:
    checkpoint: Checkpoint
    since: float  # when it came, or once it is whole, when it was last seen
    state: Literal["writing", "waiting", "scoring"] = "writing"
    manifest: SnapshotManifest | None = None
    look_at: float = 0.0


class SnapshotQueue:
    """Any thread may call `post`, `refusal` and the properties, which touch no file."""

    def __init__(
        self,
        run: RunFolder,
        report: Callable[[Evaluation], None],
        scores: Scores,
        timeout_s: float,
        training: int | None = None,
    ) -> None:
        """Attempts before `training` have ended, and later ones are not ours."""
        self._run, self._scores, self.timeout_s, self._training = run, scores, timeout_s, training
        self.lock = Lock(run.path, "scoring")  # two scorers would remove each other's work
        self._inbox: deque[tuple[Checkpoint, Change]] = deque()
        self._entries: dict[Snapshot, _Entry] = {}
        self._ended: dict[Snapshot, bool] = {}  # whether it failed, and is kept in the spool
        self._results = _Results(run, report)
        self._scanned_at: float | None = None

    @property
    def scoring(self) -> bool:
        """If not, snapshots are left to an `aptbench watch`, whose results are reported."""
        return self.lock.held

    @property
    def pending(self) -> int:
        """Snapshots in the spool, or on their way there."""
        coming = {checkpoint.name for checkpoint, change in self._inbox.copy() if change == "due"}
        return len(coming | {snapshot.path.name for snapshot in self._entries.copy()})

    @property
    def settled(self) -> bool:
        return self._scanned_at is not None and not self._inbox and not self._entries

    @property
    def has_whole_snapshots(self) -> bool:
        return any(entry.state != "writing" for entry in self._entries.copy().values())

    @property
    def has_news(self) -> bool:
        return bool(self._inbox)

    def refusal(self, room: float, *, last: bool) -> Unscored | None:
        """Exports are limited to `room` snapshots, of which one is kept for the last step."""
        if self.scoring or self.pending + (1 if last else 2) <= room:
            return None
        reason = "Unscored exports have reached export_limit_gb. `aptbench watch` makes room."
        return Unscored("skipped", reason)

    def post(self, checkpoint: Checkpoint, change: Change) -> None:
        """The next tick applies it. A step is "due" before its snapshot is written."""
        self._inbox.append((checkpoint, change))

    def tick(self, *, scan: bool = False) -> None:
        """Between scans it lists only the snapshots that are being written, one call each."""
        self._results.lineage.cache_clear()
        while self._inbox:
            self._apply(*self._inbox[0])
            self._inbox.popleft()
        now = time.monotonic()
        if scan or self._scanned_at is None or now - self._scanned_at >= _SCAN_EVERY_S:
            self._scan(now)
            self._scanned_at = now
        for snapshot, entry in list(self._entries.items()):
            if entry.state == "writing" and (scan or now >= entry.look_at):
                entry.look_at = now + min((now - entry.since) / 4, _SCAN_EVERY_S)
                self._look_at(snapshot, entry, now)
        if self.scoring and self._scores == "newest":
            # The starting weights are where every curve begins.
            for snapshot in (snapshot for snapshot in self._waiting()[:-1] if snapshot.step):
                attempt = self._run.attempt(snapshot.attempt)
                exported = attempt is not None and attempt.settings.get("mode") == "export"
                self._finish(snapshot, _LEFT_FOR_WATCH if exported else _OVERTAKEN, keep=exported)
        self._results.write()

    def next_to_score(self) -> Checkpoint | None:
        if not (self.scoring and (waiting := self._waiting())):
            return None
        entry = self._entries[waiting[0]]
        entry.state = "scoring"
        return entry.checkpoint

    def close(self, why_unscored: str | None = None) -> None:
        """Given a reason, records it for what is left to score, which stays in the spool."""
        try:
            if self._scanned_at is not None or self._inbox:
                self.tick(scan=True)
            if why_unscored and self.scoring:
                for snapshot in sorted(self._entries):
                    self._finish(snapshot, Unscored("failed", why_unscored), keep=True)
        finally:
            self.lock.release()

    def _finish(self, snapshot: Snapshot, unscored: Unscored | None, *, keep: bool = False) -> None:
        """The worker stores scores itself, and those stand even if it then dies."""
        if (entry := self._entries.get(snapshot)) is None:
            return
        stored = self._run.result(snapshot.path.name)
        if stored and (stored.status == "ok" or not unscored):
            result = stored
        else:
            why = unscored or Unscored("failed", "The sidecar's result is not in the run folder.")
            result = Evaluation.of(entry.checkpoint, **why._asdict())
        self._results.add(result, is_new=result is not stored)  # the last call that can raise
        only_copy = entry.state != "writing" and entry.checkpoint.source is None
        if result.status != "ok" and (keep or (self._scores == "all" and only_copy)):
            self._ended[snapshot] = True
        else:
            self._remove(snapshot)  # first, since the disk may be full
        self._results.write()
        del self._entries[snapshot]

    def _waiting(self) -> list[Snapshot]:
        return sorted(s for s, entry in self._entries.items() if entry.state == "waiting")

    def _apply(self, checkpoint: Checkpoint, change: Change) -> None:
        snapshot = Snapshot.of(self._run.spool, checkpoint)
        if snapshot in self._ended:
            return
        if change == "due":
            self._entries.setdefault(snapshot, _Entry(checkpoint, time.monotonic()))
            self._results.forget_skip(checkpoint.name)
        elif change == "scored" or snapshot in self._entries:
            self._finish(snapshot, None if change == "scored" else change)
        else:
            self._results.add(Evaluation.of(checkpoint, **change._asdict()), is_new=True)

    def _scan(self, now: float) -> None:
        """Finds what other jobs have left in the spool, and what they have taken from it."""
        if self._scores != "none":
            self.lock.try_acquire()
        present = set(snapshots(self._run.spool))
        for snapshot in sorted(present):
            if (is_kept := self._ended.get(snapshot)) is False:
                snapshot.remove()  # a slow rank has written there again
            elif not is_kept and snapshot not in self._entries:
                self._adopt(snapshot, now)
        for snapshot, entry in list(self._entries.items()):
            if self._is_abandoned(snapshot) and entry.state != "scoring":
                self._remove(snapshot)
                del self._entries[snapshot]
            elif snapshot in present:
                entry.since = entry.since if entry.state == "writing" else now
            elif not (entry.state == "scoring" and self.scoring):
                if (result := self._run.result(snapshot.path.name)) and result.status != "skipped":
                    self._finish(snapshot, None)
                elif now - entry.since > self.timeout_s:
                    self._finish(snapshot, Unscored("failed", "The snapshot is not in the spool."))
        if not self.scoring:
            self._results.add_other_jobs()

    def _is_abandoned(self, snapshot: Snapshot) -> bool:
        """Never for `watch`, since a later resume can bring an abandoned branch back."""
        may_be = self.scoring and self._scores == "newest" and snapshot.attempt != self._training
        return may_be and self._results.lineage().rolled_back(snapshot.attempt, snapshot.step)

    def _adopt(self, snapshot: Snapshot, now: float) -> None:
        if self._training and snapshot.attempt > self._training:
            return
        stored = self._run.result(snapshot.path.name)
        if stored and stored.status == "ok":
            self._remove(snapshot)
        else:
            self._entries[snapshot] = _Entry(snapshot.checkpoint(), now)

    def _look_at(self, snapshot: Snapshot, entry: _Entry, now: float) -> None:
        done, failure = snapshot.markers()
        entry.manifest = entry.manifest or snapshot.manifest()
        if entry.manifest and not failure and done >= entry.manifest.writers:
            entry.checkpoint, entry.state = entry.manifest.checkpoint, "waiting"
            return
        if snapshot.attempt < (self._training or 0):
            failure = failure or "The snapshot is torn: the job ended while it was being written."
        elif now - entry.since > self.timeout_s:
            late = f"The snapshot is torn: a rank had not written it in {self.timeout_s:g} s."
            failure = failure or late
        if failure:
            self._finish(snapshot, Unscored("failed", failure))

    def _remove(self, snapshot: Snapshot) -> None:
        self._ended[snapshot] = False
        with suppress(OSError):  # the next scan tries again
            snapshot.remove()


class _Results:
    """Reports each result once, and stores those that the worker has not."""

    def __init__(self, run: RunFolder, report: Callable[[Evaluation], None]) -> None:
        self._run, self._report = run, report
        self.lineage = cache(lambda: Lineage(run.attempts()))  # read at most once a tick
        self._unwritten: dict[str, Evaluation] = {}
        self._reported: set[tuple[str, str]] = set()
        self._listed = run.result_names()

    def add(self, result: Evaluation, *, is_new: bool = False) -> None:
        if is_new:
            self._unwritten[result.name] = result
        is_known = (result.name, result.status) in self._reported
        if not (is_known or self.lineage().rolled_back(result.attempt, result.step)):
            self._reported.add((result.name, result.status))
            self._report(result)

    def add_other_jobs(self) -> None:
        names = self._run.result_names()
        for result in filter(None, map(self._run.result, sorted(names - self._listed))):
            self.add(result)
        self._listed = names

    def forget_skip(self, name: str) -> None:
        if (name, "skipped") in self._reported:
            self._unwritten.pop(name, None)
            self._run.forget_skip(name)

    def write(self) -> None:
        with suppress(OSError):  # a full disk may have room again at the next tick
            for name, result in list(self._unwritten.items()):
                if not ((stored := self._run.result(name)) and stored.status == "ok"):
                    self._run.write(result)
                del self._unwritten[name]
