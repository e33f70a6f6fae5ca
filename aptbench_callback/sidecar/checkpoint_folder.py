"""Brings checkpoints into the queue from a folder where a trainer writes and deletes them."""

import json
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.evaluation.saved_model import CheckpointReader
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store.results import Checkpoint, Evaluation, Method
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.weights.checkpoints import (
    TORCH_SUFFIXES,
    SavedCheckpoint,
    children,
    find_checkpoint,
    is_run_folder,
    progress_of,
    step_paths,
    walk,
)
from aptbench_callback.weights.hf_folder import weight_files

# How long a checkpoint must stand still to be taken as whole, and as never to be whole. One in a
# format that we do not know has little else to show it.
_QUIET_S, _UNKNOWN_FORMAT_QUIET_S, _ABANDONED_S = 1.0, 10.0, 300.0
_OLD_LISTED_EVERY_S = 60.0  # a long run keeps thousands of files in each of many checkpoints
_SEARCH_DEPTH = 3
_Listing = frozenset[tuple[Path, int, int]]


@dataclass
class _Seen:
    """A path with a step, as it has been since `changed_at`."""

    path: Path
    reader: CheckpointReader
    step: int
    listing: _Listing
    changed_at: float
    last_whole: _Listing  # its files when it was last found whole
    is_mixed: bool = False
    listed_at: float = 0.0
    date: int | None = None

    @cached_property
    def outcome(self) -> SavedCheckpoint | str:
        """The whole checkpoint, or why it cannot be scored."""
        if not self.path.exists():
            return f"{self.path} was deleted before its turn."
        try:
            saved = self.reader.find(self.path)
            saved.require_whole()
        except (UsageError, OSError) as error:
            return str(error)
        self.is_mixed = _is_partly_replaced(saved, self.last_whole, self.listing)
        if self.is_mixed:
            return (
                f"{self.path} is not whole: only some of its files have been written again. "
                "To score it as it is, start watch again."
            )
        self.last_whole = self.listing
        return saved

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.changed_at

    @property
    def may_grow(self) -> bool:
        # Trainer writes its state, with the token count, last of all.
        lacks_state = (self.path / "training_args.bin").exists() and not _has_state(self.path)
        if isinstance(self.outcome, str) or lacks_state:
            return self.age_s < _ABANDONED_S and self.path.exists()
        return self.outcome.format == "other" and self.age_s < _UNKNOWN_FORMAT_QUIET_S

    def rank(self) -> tuple[int, bool]:
        """Among the paths of one step, such as a trainer's own folder and its conversion."""
        if isinstance(self.outcome, str):
            names = (file.name for file, *_ in self.listing)
            return 2 + (not self.path.exists()), not any(".safetensors" in name for name in names)
        return self.outcome.format != "Hugging Face", False


class CheckpointFolder:
    """Knows a checkpoint by its files, so one that is written again is offered again.

    With `patient`, it waits for those that are still being written. It times that on its own
    clock, since the files' dates come from another.
    """

    def __init__(self, path: Path, reader: CheckpointReader, *, patient: bool) -> None:
        self.path, self.reader, self._patient = path, reader, patient
        self._seen: dict[Path, _Seen] = {}
        self._offered: dict[int, list[_Listing]] = {}

    def changes(self) -> Iterator[tuple[int, Path, SavedCheckpoint | str]]:
        """In step order: each new or changed checkpoint, whole, or why it cannot be scored."""
        for step, paths in self._look():
            listings = [seen.listing for seen in paths]
            if step in self._offered and not (self._patient and any(listings)):
                continue  # it has had its turn, and perhaps been deleted since
            if listings == self._offered.get(step):
                continue
            if self._patient and any(seen.age_s < _QUIET_S for seen in paths):
                continue
            best = min(paths, key=_Seen.rank)
            if not (self._patient and best.may_grow):
                self._offered[step] = listings
                if best.is_mixed:  # the older save keeps its result, so nothing else would say it
                    logger.warning(best.outcome)
                yield step, best.path, best.outcome

    def problems(self) -> list[str] | None:
        """What keeps each step from being scored. None while that may be about to change."""
        steps = [paths for _, paths in self._look()]
        if self._patient and any(seen.age_s < _QUIET_S for paths in steps for seen in paths):
            return None
        outcomes = [min(paths, key=_Seen.rank).outcome for paths in steps]
        return [o for o in outcomes if isinstance(o, str)] or (None if outcomes else [])

    def offer_again(self) -> None:
        self._offered.clear()

    def _look(self) -> list[tuple[int, list[_Seen]]]:
        if not self._seen:
            self.path = _holder_of_checkpoints(self.path)
        now, by_step = time.monotonic(), defaultdict(list)
        for path in sorted({*self._seen, *children(self.path)}):
            seen, date = self._seen.get(path), _date(path)
            old = seen and seen.age_s > _ABANDONED_S and seen.date == date
            if not (seen and old and now - seen.listed_at < _OLD_LISTED_EVERY_S):
                step = seen.step if seen and date is None else progress_of(path)[0]
                if step is None:
                    continue
                listing = frozenset((f, stat.st_size, stat.st_mtime_ns) for f, stat in walk(path))
                if not seen or (listing, date is None) != (seen.listing, seen.date is None):
                    whole = seen.last_whole if seen else frozenset()
                    seen = self._seen[path] = _Seen(path, self.reader, step, listing, now, whole)
                seen.listed_at, seen.date = now, date
            by_step[seen.step].append(seen)
        return sorted(by_step.items())


class Conversions:
    """Keeps one product of the converter at a time, and tries no checkpoint twice."""

    def __init__(self, reader: CheckpointReader, run: RunFolder) -> None:
        self._reader, self.folder = reader, run.spool / "converted"
        self._outcomes: dict[tuple[Path, str | None], SavedCheckpoint | str] = {}
        self._stack = ExitStack()

    def readable(self, saved: SavedCheckpoint) -> SavedCheckpoint | str:
        """It is there until the next call, or `close`. A text says why the converter failed."""
        key = saved.root, self._reader.weights_id(saved)
        if key not in self._outcomes:
            self.close()
            try:
                converted = self._reader.converted(saved, self.folder)
                self._outcomes[key] = self._stack.enter_context(converted)
            except (EvaluationError, OSError) as error:
                self._outcomes[key] = str(error)
        return self._outcomes[key]

    def close(self) -> None:
        self._outcomes = {k: v for k, v in self._outcomes.items() if isinstance(v, str)}
        self._stack.close()


class Stager:
    """Links one checkpoint at a time: links to many would keep the space of deleted ones."""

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
        self._begin_attempt, self._attempt = begin_attempt, attempt
        self._tried: dict[int, Checkpoint] = {}

    def stage_next(self, method: Method | None) -> bool:
        """`method` is how the sidecar scores. A result that was made otherwise does not count."""
        try:
            return any(self._offer(*change, method) for change in self._folder.changes())
        finally:
            self._conversions.close()

    def _offer(
        self, step: int, path: Path, saved: SavedCheckpoint | str, method: Method | None
    ) -> bool:
        unread = isinstance(saved, str)
        about = path if isinstance(saved, str) else saved
        checkpoint = self._folder.reader.describe(about, self._attempt, step)
        results = [e for e in self._run.evaluations() if e.step == step]
        if any(e.method and (unread or self._covers(e, checkpoint, method)) for e in results):
            return False
        if tried := self._tried.get(step):
            if unread or _identity(tried) == _identity(checkpoint):
                return False
            checkpoint.attempt = self._attempt = self._begin_attempt()  # a name of its own
        if isinstance(saved, str):
            change = Unscored("skipped", saved)
        elif isinstance(ready := self._conversions.readable(saved), str):
            self._tried[step], change = checkpoint, Unscored("failed", ready)
        elif problem := self._stage(ready, checkpoint):
            change = Unscored("skipped", f"{path} could not be read: {problem}")
        else:
            self._tried[step] = checkpoint
            self._queue.post(checkpoint, "due")
            return True
        self._queue.post(checkpoint, change)
        self._queue.tick()  # the next conversion may take long
        return False

    def _covers(self, result: Evaluation, checkpoint: Checkpoint, method: Method | None) -> bool:
        assert result.method is not None and checkpoint.source is not None
        if method and not method.suites.items() <= result.method.suites.items():
            return False
        if method and result.series != self._run.series_for(method):  # that curve would have a gap
            return False
        if result.weights_id:
            return (result.weights_id, result.tokens or checkpoint.tokens) == _identity(checkpoint)
        # Format 1 kept no identity, which leaves the files' dates.
        with suppress(OSError, UsageError):
            written = max(file.stat().st_mtime for file in weight_files(Path(checkpoint.source)))
            return written <= self._run.stored_at(result)
        return True

    def _stage(self, saved: SavedCheckpoint, checkpoint: Checkpoint) -> str | None:
        snapshot = Snapshot.of(self._run.spool, checkpoint)
        try:
            saved.link_into(snapshot.model, outlast=True)
            find_checkpoint(snapshot.model, None, converted=True).require_whole()
            manifest = SnapshotManifest(checkpoint=checkpoint, writers=0, pause_s=0)
            snapshot.write_manifest(manifest, (snapshot.model / "config.json").read_text())
        except (OSError, UsageError) as error:
            snapshot.remove()
            return str(error)
        return None


def _holder_of_checkpoints(folder: Path) -> Path:
    """The folder itself, or else the only one below it that holds steps with weights."""
    level, suffixes = [folder], (*TORCH_SUFFIXES, ".safetensors", ".distcp")
    for _ in range(0 if step_paths(folder) else _SEARCH_DEPTH):
        level = [c for p in level for c in children(p) if c.is_dir() and not is_run_folder(c)]
        holders = [
            path
            for path in level
            if any(file.suffix in suffixes for s in step_paths(path) for file, _ in walk(s))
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


def _is_partly_replaced(saved: SavedCheckpoint, before: _Listing, now: _Listing) -> bool:
    """While a save overwrites an older one, each file can be whole, and the old index still fit."""
    if saved.format == "other":  # we do not know which files are its weights
        return False
    kept, replaced = (
        {file for file, *_ in files}.intersection(saved.files)
        for files in (before & now, before - now)
    )
    # The index is written last, and a launch with more ranks may have left files that it omits.
    return bool(replaced) and any(file.suffix != ".distcp" for file in kept)


def _identity(checkpoint: Checkpoint) -> tuple[str | None, int | None]:
    return checkpoint.weights_id, checkpoint.tokens


def _date(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _has_state(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    return False
