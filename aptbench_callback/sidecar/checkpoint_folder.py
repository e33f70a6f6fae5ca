"""Brings checkpoints into the queue from a folder where a trainer writes and deletes them."""

import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.saved_model import describe_saved, progress_of
from aptbench_callback.sidecar.queue import SnapshotQueue, Unscored
from aptbench_callback.store.results import Checkpoint, Evaluation, Method
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.weights.loading import weight_files

# How long a folder must stand still to be taken as whole, and to be taken as never to be whole.
_QUIET_S, _ABANDONED_S = 1.0, 300.0
_Listing = frozenset[tuple[str, int, int]]


class CheckpointFolder:
    """Knows a checkpoint by its files, so one that is written again is offered again.

    With `patient`, it waits for those that are still being written. It times that on its own
    clock, since the files' dates come from another.
    """

    def __init__(self, path: Path, *, patient: bool) -> None:
        self.path, self._patient = path, patient
        self._changed: dict[Path, tuple[_Listing, float]] = {}
        self._steps: dict[Path, int] = {}
        self._offered: dict[int, list[_Listing]] = {}

    def changes(self) -> Iterator[tuple[int, Path, str | None]]:
        """In step order: each new or changed checkpoint, and why it cannot be scored."""
        by_step = defaultdict(list)
        for path, step in sorted(self._look().items()):
            by_step[step].append(path)
        for step, paths in sorted(by_step.items()):
            listings = [self._changed[path][0] for path in paths]
            if listings == self._offered.get(step):
                continue
            if not any(listings) and step in self._offered:  # deleted after its turn
                continue
            # A trainer's own folder may lie beside its conversion.
            problems = {path: problem_with(path) for path in paths}
            path = min(paths, key=lambda path: (problems[path] is not None, not path.exists()))
            if not path.exists():
                problems[path] = f"{path} was deleted before its turn."
            elif self._patient and self._may_grow(path, whole=not problems[path]):
                continue
            self._offered[step] = listings
            yield step, path, problems[path]

    def is_changing(self) -> bool:
        return any(time.monotonic() - at < _QUIET_S for _, at in self._changed.values())

    def offer_again(self) -> None:
        self._offered.clear()

    def _look(self) -> dict[Path, int]:
        for path in {*self._steps, *subfolders(self.path)}:
            listing = _listing(path)
            if path not in self._changed or listing != self._changed[path][0]:
                self._changed[path] = listing, time.monotonic()
                if (step := progress_of(path)[0]) is not None and path.exists():
                    self._steps[path] = step
        return self._steps

    def _may_grow(self, path: Path, *, whole: bool) -> bool:
        # Trainer writes its state, with the token count, last of all.
        lacks_state = (path / "training_args.bin").exists() and not _has_state(path)
        wait_s = _QUIET_S if whole and not lacks_state else _ABANDONED_S
        return time.monotonic() - self._changed[path][1] < wait_s


class Stager:
    """Links one checkpoint at a time: links to many would keep the space of deleted ones."""

    def __init__(
        self,
        folder: CheckpointFolder,
        run: RunFolder,
        queue: SnapshotQueue,
        settings: Settings,
        begin_attempt: Callable[[], int],
        attempt: int,
    ) -> None:
        self._folder, self._run, self._queue, self._settings = folder, run, queue, settings
        self._begin_attempt, self._attempt = begin_attempt, attempt
        self._tried: dict[int, Checkpoint] = {}

    def stage_next(self, method: Method | None) -> bool:
        """`method` is how the sidecar scores. A result that was made otherwise does not count."""
        for step, path, problem in self._folder.changes():
            checkpoint = describe_saved(path, self._settings, self._attempt, step)
            results = [e for e in self._run.evaluations() if e.step == step]
            if any(e.method and (problem or self._covers(e, checkpoint, method)) for e in results):
                continue
            if tried := self._tried.get(step):
                if problem or (tried.weights_id, tried.tokens) == _identity(checkpoint):
                    continue
                checkpoint.attempt = self._attempt = self._begin_attempt()  # a name of its own
            if not (problem := problem or self._stage(path, checkpoint)):
                self._tried[step] = checkpoint
                self._queue.post(checkpoint, "due")
                return True
            self._queue.post(checkpoint, Unscored("skipped", problem))
        return False

    def _covers(self, result: Evaluation, checkpoint: Checkpoint, method: Method | None) -> bool:
        assert result.method is not None and checkpoint.source is not None
        if method and not method.suites.items() <= result.method.suites.items():
            return False
        if result.weights_id:
            return (result.weights_id, result.tokens or checkpoint.tokens) == _identity(checkpoint)
        # Format 1 kept no identity, which leaves the files' dates.
        with suppress(OSError, UsageError):
            written = max(file.stat().st_mtime for file in weight_files(Path(checkpoint.source)))
            return written <= self._run.stored_at(result)
        return True

    def _stage(self, path: Path, checkpoint: Checkpoint) -> str | None:
        snapshot = Snapshot.of(self._run.spool, checkpoint)
        try:
            snapshot.model.mkdir(parents=True, exist_ok=True)
            others = (f for pattern in ("*.index.json", "*.py") for f in path.glob(pattern))
            for file in (*weight_files(path), path / "config.json", *others):
                _link_or_copy(file, snapshot.model / file.name)
            if not (problem := problem_with(snapshot.model)):
                manifest = SnapshotManifest(checkpoint=checkpoint, writers=0, pause_s=0)
                snapshot.write_manifest(manifest, (snapshot.model / "config.json").read_text())
                return None
        except (OSError, UsageError) as error:
            problem = f"{path} could not be read: {error}"
        snapshot.remove()
        return problem


def subfolders(folder: Path) -> list[Path]:
    """A name that starts with `tmp` or a dot is that of a save in progress."""
    return [p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "tmp"))]


def problem_with(checkpoint: Path) -> str | None:
    """Why it cannot be scored as it now stands."""
    try:
        for file in weight_files(checkpoint):
            safe_open(file, "pt")
        json.loads((checkpoint / "config.json").read_bytes())
    except UsageError as error:
        return str(error)
    except (OSError, ValueError, SafetensorError) as error:
        return f"{checkpoint} is not whole: {error}"
    return None


def _identity(checkpoint: Checkpoint) -> tuple[str | None, int | None]:
    return checkpoint.weights_id, checkpoint.tokens


def _listing(folder: Path) -> _Listing:
    try:
        stats = {path.name: path.stat() for path in folder.iterdir()}
    except OSError:
        return frozenset()
    return frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())


def _has_state(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    return False


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system, or another owner
        shutil.copyfile(source, target)
