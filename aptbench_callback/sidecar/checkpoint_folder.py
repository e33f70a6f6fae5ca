"""Brings checkpoints into the queue from a folder where a trainer writes and deletes them."""

import errno
import json
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import warn_once
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store.results import Checkpoint, Evaluation, Method
from aptbench_callback.store.run_folder import RunFolder, append_log
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.weights.checkpoint_formats import HUGGING_FACE
from aptbench_callback.weights.checkpoint_sources import Location, Stamp, open_location
from aptbench_callback.weights.checkpoint_steps import (
    CONVERTED,
    COUNTS_SAVES,
    STATE,
    TrainerState,
    counts_saves,
    fits,
    require_one_stage,
    step_in_name,
    step_of,
)
from aptbench_callback.weights.checkpoints import (
    CheckpointReader,
    Listing,
    SavedCheckpoint,
    children,
    find_checkpoint,
    has_step,
    holds_weights,
    list_files,
)

# How long a checkpoint must stand still to be taken as whole if only a converter reads it, and to
# be taken as never to be whole.
_UNKNOWN_FORMAT_QUIET_S, _ABANDONED_S = 10.0, 300.0
_SEARCH_DEPTH = 3
_AVERAGED = re.compile(r"[-_.](merged|ema|avg|averaged|swa)", re.I)
# A fault in a converter or in the worker reaches us only as text.
_PASSING = [
    os.strerror(code)
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.ENOMEM)
]


class _Save(Stored):
    root: str
    step: int
    files: dict[str, Stamp]


class WholeSaves:
    """Kept in the run folder, a line for each save, so that it outlasts a restart."""

    def __init__(self, run: RunFolder) -> None:
        self._file = run.path / "checkpoints.jsonl"
        self._stamps: dict[str, dict[str, Stamp]] = {}
        self.steps: dict[str, int] = {}
        for line in self._file.read_bytes().splitlines() if self._file.is_file() else []:
            with suppress(ValueError):  # a killed job leaves half a line
                self._remember(_Save.parse(json.loads(line), self._file))

    def holds(self, saved: SavedCheckpoint) -> bool:
        return self._stamps.get(str(saved.root)) == _by_name(saved)

    def note(self, saved: SavedCheckpoint, step: int, *, whole: bool = True) -> None:
        save = _Save(root=str(saved.root), step=step, files=_by_name(saved) if whole else {})
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(save.model_dump())}")
        self._remember(save)

    def left_over(self, saved: SavedCheckpoint) -> str | None:
        """A file of the older save among a newer one's. Each can be whole, and the index fit."""
        before, now = self._stamps.get(str(saved.root), {}), _by_name(saved)
        both = [(name, before[name], now[name]) for name in now if name in before]
        # A file in an unknown format may have seemed whole while it was being written.
        if any(old != new and (saved.format or new.size <= old.size) for _, old, new in both):
            return next((name for name, old, new in both if old == new), None)
        return None

    def _remember(self, save: _Save) -> None:
        self._stamps[save.root], self.steps[save.root] = save.files, save.step


def _by_name(saved: SavedCheckpoint) -> dict[str, Stamp]:
    return {str(f.path.relative_to(saved.root.path)): stamp for f, stamp in saved.stamps.items()}


class Offer(NamedTuple):
    step: int
    root: Location
    outcome: SavedCheckpoint | str  # whole, or why it cannot be scored


@dataclass
class _Seen:
    """A checkpoint as it has been from `since` to `until`, on our own clock."""

    root: Location
    step: int | None
    listing: Listing
    since: float
    until: float
    is_deleted: bool = False
    outcome: SavedCheckpoint | str | None = None  # once it has stood still

    def rank(self) -> tuple[bool, bool, bool, bool]:
        """Among those of one step, such as a trainer's own folder and its conversion."""
        if isinstance(self.outcome, SavedCheckpoint):
            unread, is_hf = False, self.outcome.format is HUGGING_FACE
        else:
            unread, is_hf = True, any(".safetensors" in file.name for file in self.listing)
        return self.is_deleted, bool(_AVERAGED.search(self.root.name)), unread, not is_hf


class CheckpointFolder:
    """Knows a checkpoint by its files, so one that is written again is offered again.

    With `patient`, it waits for those that are still being written, and for a source that is down.
    """

    def __init__(
        self,
        location: Location | Path,
        reader: CheckpointReader,
        *,
        patient: bool,
        pattern: str | None = None,
    ) -> None:
        self.location, self.reader = open_location(location), reader
        self.whole_saves = WholeSaves(reader.run)
        self._patient, self._pattern = patient, pattern
        self._seen: dict[Location, _Seen] = {}
        self._offered: dict[int, list[Listing]] = {}
        self._retries: dict[int, tuple[float, float]] = {}  # when, and after how long a wait
        self._has_looked = False

    def changes(self) -> Iterator[Offer]:
        """Each new or changed checkpoint, in step order."""
        before = None
        for step, rivals in self._look():
            best, listings = min(rivals, key=_Seen.rank), [seen.listing for seen in rivals]
            retry_at, wait_s = self._retries.get(step, (float("inf"), 0))
            is_news = step not in self._offered or (
                self._patient
                and any(listings)  # or it has been deleted since its turn
                and (listings != self._offered[step] or time.monotonic() >= retry_at)
            )
            settled = all(seen.outcome for seen in rivals)
            if is_news and settled and not (self._patient and _may_grow(best, before)):
                assert best.outcome is not None
                self._offered[step], self._retries[step] = listings, (float("inf"), wait_s)
                self._name_the_others(best, rivals)
                yield Offer(step, best.root, best.outcome)
            before = best.outcome if isinstance(best.outcome, SavedCheckpoint) else before

    def retry(self, step: int) -> None:
        """After a passing fault. Each wait is twice the last."""
        wait_s = min(2 * self._retries[step][1] or 2, _ABANDONED_S)
        self._retries[step] = time.monotonic() + wait_s, wait_s

    def offer_again(self) -> None:
        self._offered.clear()

    def problems(self) -> list[str]:
        """What keeps the checkpoints that have been seen from being scored."""
        steps, among = self._by_step(), f" among {self._pattern}" if self._pattern else ""
        if not (steps or self._seen or self.location.local):
            return [f"Nothing is at {self.location}{among}, or your credentials do not show it."]
        if not steps:
            return [
                f"{self.location} holds no checkpoint folder{among} that is whole and has a step "
                "in its name, such as checkpoint-500."
            ]
        outcomes = (min(rivals, key=_Seen.rank).outcome for _, rivals in steps)
        return [outcome for outcome in outcomes if isinstance(outcome, str)]

    def _look(self) -> list[tuple[int, list[_Seen]]]:
        try:
            self._list()
            known = self.whole_saves.steps.items()
            names = {(s, Path(root).name.rpartition("@")[2]) for root, s in known}
            names |= {(s, seen.root.name) for s, rivals in self._by_step() for seen in rivals}
            require_one_stage(names)
            for seen in self._seen.values():
                still = not self._patient or seen.until - seen.since >= seen.root.quiet_s
                if seen.step is not None and still and not seen.outcome:
                    seen.outcome = self._examine(seen, seen.step)
        except OSError as error:
            if not (self._patient and self._has_looked):
                raise OSError(f"Cannot follow {self.location}: {error}") from None
            warn_once(f"Cannot follow {self.location}, and will try again: {error}")
        self._has_looked = True
        return self._by_step()

    def _list(self) -> None:
        if not self._by_step():
            self.location = _holder_of_checkpoints(self.location, self._pattern)
        present = {child for child in children(self.location) if fits(child.name, self._pattern)}
        now, poll_s = time.monotonic(), self.location.poll_s
        shortest_s = 0 if self.location.local else poll_s  # requests are rationed
        for root, seen in self._seen.items():
            if root not in present and not seen.is_deleted:
                self._seen[root] = _Seen(root, seen.step, {}, now, now, is_deleted=True)
            elif root not in present:
                seen.until = now
        for root in sorted(present, key=str):
            old = self._seen.get(root)
            old = None if old and old.is_deleted else old
            # A long run keeps thousands of files in each of many checkpoints.
            if old and now - old.until < min(shortest_s + (old.until - old.since) / 5, 30 * poll_s):
                continue
            is_numbered = step_in_name(root.name, self._pattern) is not None
            listing, listed_at = list_files(root, 8 if is_numbered else 2), time.monotonic()
            if old and old.listing == listing:
                old.until = listed_at
            else:
                step = self._step(root, listing)
                self._seen[root] = _Seen(root, step, listing, listed_at, listed_at)

    def _step(self, root: Location, listing: Listing) -> int | None:
        if counts_saves(root.name, listing) and "{step}" not in (self._pattern or ""):
            warn_once(
                f"{root} {COUNTS_SAVES} It is left out. Save to step_N, or, if the number is the "
                "step, add --pattern 'checkpoint_{step}'."
            )
            return None
        step = step_of(root, [f.name for f in listing if f.parent == root], self._pattern)
        if step is None and holds_weights(listing):
            warn_once(
                f"{root} is left out, since it names no step. Score it with `aptbench eval` and "
                "--step, or mark the step in its name with --pattern, as in 'model_{step}'."
            )
        return step

    def _examine(self, seen: _Seen, step: int) -> SavedCheckpoint | str:
        if seen.is_deleted:
            return f"{seen.root} was deleted before its turn."
        try:
            saved = self.reader.find(seen.root, seen.listing)
            if self.whole_saves.holds(saved):
                return saved
            saved.require_whole()
        except (UsageError, FileNotFoundError, PermissionError) as error:
            return str(error)
        if old := self.whole_saves.left_over(saved):
            warn_once(
                problem := f"{seen.root} is not whole: some of its files have been written again, "
                f"but not {old}. If it is meant so, give all its files a new date."
            )
            return problem
        self.whole_saves.note(saved, step)
        return saved

    def _by_step(self) -> list[tuple[int, list[_Seen]]]:
        by_step = defaultdict(list)
        for seen in self._seen.values():
            if seen.step is not None:
                by_step[seen.step].append(seen)
        return sorted(by_step.items())

    def _name_the_others(self, best: _Seen, rivals: list[_Seen]) -> None:
        own = CONVERTED.sub("", best.root.name)
        for seen in rivals:
            if CONVERTED.sub("", seen.root.name) != own and not seen.is_deleted:
                warn_once(
                    f"{seen.root} is left out, since {best.root.name} has the same step. "
                    "Choose between them with --pattern."
                )


class Turn(NamedTuple):
    checkpoint: Checkpoint
    saved: SavedCheckpoint | None
    outcome: Path | Unscored  # the local folder to score, or why there is none
    state: TrainerState | None = None


class Conversions:
    """Makes a checkpoint, whatever its place and format, into the one local folder that is next."""

    def __init__(self, reader: CheckpointReader, run: RunFolder) -> None:
        self._reader, self._scratch = reader, run.spool / "next"
        self._held: tuple[str, str] | None = None
        self._failures: dict[tuple[str, str], str] = {}

    def readable(self, saved: SavedCheckpoint) -> Path:
        """It is there until the next call, or `close`. No converter fails twice on the same."""
        key, folder = (str(saved.root), self._reader.weights_id(saved)), self._scratch / "model"
        if key in self._failures:
            raise EvaluationError(self._failures[key])
        if key != self._held or not folder.exists():
            self.close()
            try:
                self._reader.fetch(saved, folder, outlast=True)
            except EvaluationError as error:
                if not _is_passing(str(error)):
                    self._failures[key] = str(error)
                raise
            self._held = key
        return folder

    def close(self) -> None:
        self._held = None
        shutil.rmtree(self._scratch, ignore_errors=True)


class Stager:
    """`stage_next` leaves the queue alone, so it may run on a thread while the sidecar scores."""

    def __init__(
        self,
        folder: CheckpointFolder,
        run: RunFolder,
        queue: SnapshotQueue,
        conversions: Conversions,
        begin_attempt: Callable[[], int],
        attempt: int,
    ) -> None:
        self._folder, self._run, self._queue, self._conversions = folder, run, queue, conversions
        self._begin_attempt, self.attempt = begin_attempt, attempt
        self._method: Method | None = None
        self._done: dict[int, Checkpoint] = {}  # scored by that method, or in the queue
        self._names: set[str] = set()
        self._logged_step = 0

    def begin_attempt(self) -> int:
        self.attempt = self._begin_attempt()
        return self.attempt

    def stage_next(self, method: Method) -> list[Turn]:
        """The turns up to the first checkpoint that had to be fetched. Each is for `submit`."""
        turns = []
        for offer in self._folder.changes():
            if turn := self._turn(offer, method):
                turns.append(turn)
                if turn.saved:
                    break
        return turns

    def submit(self, turn: Turn, method: Method) -> None:
        """`method` is that of a sidecar with this checkpoint's tokenizer and config."""
        checkpoint, outcome = turn.checkpoint, turn.outcome
        if turn.saved and self._is_done(checkpoint, turn.saved, method):
            return
        try:
            checkpoint.attempt = self.attempt
            if checkpoint.name in self._names:  # the queue takes each name once
                checkpoint.attempt = self.begin_attempt()
            self._names.add(checkpoint.name)
            if isinstance(outcome, Path):
                self._store_rates(turn.state)
                self._spool(checkpoint, outcome)
                self._done[checkpoint.step] = checkpoint
        except OSError as error:
            outcome = self._try_later(checkpoint, error)
        self._queue.post(checkpoint, outcome if isinstance(outcome, Unscored) else "due")

    def note(self, result: Evaluation) -> None:
        """Takes what the queue reports."""
        if result.status == "failed" and result.name in self._names:
            self._done.pop(result.step, None)
            if _is_passing(result.reason or ""):
                self._folder.retry(result.step)

    def _turn(self, offer: Offer, method: Method) -> Turn | None:
        step, root, saved = offer
        checkpoint = Checkpoint(step=step, attempt=self.attempt, source=str(root))
        if isinstance(saved, str):
            unscored = step not in self._scored(method)
            return Turn(checkpoint, None, Unscored("skipped", saved)) if unscored else None
        try:
            checkpoint = self._folder.reader.describe(saved, self.attempt, step)
            if self._is_done(checkpoint, saved, method):
                return None
            state = saved.read_state()
            return Turn(checkpoint, saved, self._fetch(saved, step), state)
        except EvaluationError as error:
            outcome = Unscored("failed", str(error))
        except UsageError as error:
            outcome = Unscored("skipped", str(error))
        except FileNotFoundError:
            outcome = Unscored("skipped", f"{root} was deleted before its turn.")
        except OSError as error:
            outcome = self._try_later(checkpoint, error)
        self._conversions.close()
        return Turn(checkpoint, saved, outcome)

    def _fetch(self, saved: SavedCheckpoint, step: int) -> Path:
        folder = self._conversions.readable(saved)
        if not saved.root.local:
            try:
                find_checkpoint(folder, None).require_whole()
            except UsageError as error:
                self._folder.whole_saves.note(saved, step, whole=False)
                raise UsageError(str(error).replace(str(folder), str(saved.folder))) from error
        return folder

    def _try_later(self, checkpoint: Checkpoint, error: OSError) -> Unscored:
        self._folder.retry(checkpoint.step)
        return Unscored("skipped", f"{checkpoint.source} could not be fetched: {error}")

    def _scored(self, method: Method) -> dict[int, Checkpoint]:
        if method != self._method:
            size = self._folder.reader.settings.merge
            scored = self._run.scored_steps(method).items()
            self._done = {
                step: e for step, e in scored if size in (None, e.merged and e.merged.size)
            }
            self._method = method
        return self._done

    def _is_done(self, checkpoint: Checkpoint, saved: SavedCheckpoint, method: Method) -> bool:
        done = self._scored(method).get(checkpoint.step)
        if isinstance(done, Evaluation) and not done.weights_id:  # that leaves the files' dates
            dates = [saved.listing[file].version for file in saved.weights]
            stored_ns = self._run.stored_at(done) * 1e9
            return all(isinstance(date, int) and date <= stored_ns for date in dates)
        return (
            done is not None
            and done.weights_id == checkpoint.weights_id
            and checkpoint.tokens in (None, done.tokens)
        )

    def _store_rates(self, state: TrainerState | None) -> None:
        if state and not self._run.last_training():
            after = self._logged_step if state.global_step > self._logged_step else 0
            append_log(self._run, self.attempt, [row for row in state.log() if row.step > after])
            for stale in self._run.path.glob("attempts/*/rates.json"):  # the schedule may change
                stale.unlink()
            self._run.store_planned_rates(self.attempt, state.planned_rates())
            self._logged_step = state.global_step

    def _spool(self, checkpoint: Checkpoint, folder: Path) -> None:
        snapshot = Snapshot.of(self._run.spool, checkpoint)
        try:
            snapshot.path.mkdir()
            folder.rename(snapshot.model)
            manifest = SnapshotManifest(checkpoint=checkpoint, writers=0, pause_s=0)
            snapshot.write_manifest(manifest, (snapshot.model / "config.json").read_text("utf-8"))
        except OSError:
            snapshot.remove()
            raise


def _is_passing(reason: str) -> bool:
    return any(fault in reason for fault in _PASSING)


def _may_grow(seen: _Seen, before: SavedCheckpoint | None) -> bool:
    """`before` is the whole checkpoint of an earlier step, which shows what files to expect."""
    saved, still_s = seen.outcome, seen.until - seen.since
    if seen.is_deleted or still_s >= _ABANDONED_S:
        return False
    if not isinstance(saved, SavedCheckpoint):
        return True
    if not saved.format:
        return still_s < _UNKNOWN_FORMAT_QUIET_S
    if not seen.root.quiet_s:
        return False
    # An upload has no order. On a disk, Trainer writes its state, with the tokens, last of all.
    expected = {f.name for f in (*before.config, *before.tokenizer)} if before else set()
    if expected - {file.name for file in (*saved.config, *saved.tokenizer)} and saved.tokenizer:
        return True
    if saved.holds(STATE):
        return bool(seen.root.local and not saved.read_state())  # an object is whole
    had_state = bool(before and before.holds(STATE) and not seen.root.local)
    return had_state or saved.holds("training_args.bin")


def _holder_of_checkpoints(folder: Location, pattern: str | None) -> Location:
    """The folder itself, or else the only one below it that holds steps with weights."""

    def steps(holder: Location) -> Iterator[Location]:
        return (c for c in children(holder) if fits(c.name, pattern) and has_step(c, pattern))

    level = [folder]
    for _ in range(0 if any(steps(folder)) else _SEARCH_DEPTH):
        level = [c for place in level for c in children(place) if "attempts" not in c.entries()]
        holders = [
            place for place in level if any(map(holds_weights, map(list_files, steps(place))))
        ]
        if len(holders) > 1:
            first = shlex.quote(str(holders[0]))
            raise UsageError(
                f"{folder} holds checkpoints in both {holders[0]} and {holders[1]}, which may be "
                f"of different runs. Name one, as in `aptbench watch {first}`."
            )
        if holders:
            return holders[0]
    return folder
