"""Brings checkpoints into the spool from a folder where a trainer writes and deletes them."""

import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.saved_model import describe_saved, progress_of
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import Snapshot, SnapshotManifest, snapshots
from aptbench_callback.weights.loading import require_weights

# A checkpoint that has not changed for this long, and is still not whole, never will be.
_SETTLED_S = 300


def checkpoints_in(folder: Path) -> list[Path]:
    """In step order. A name that starts with `tmp` or a dot is that of a save in progress."""
    children = [p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "tmp"))]
    steps = {child: progress_of(child)[0] for child in children}
    return [child for _, child in sorted((s, c) for c, s in steps.items() if s is not None)]


def problem_with(checkpoint: Path) -> str | None:
    """Why it cannot be scored as it now stands."""
    try:
        require_weights(checkpoint)
        json.loads((checkpoint / "config.json").read_bytes())
        names = {"model.safetensors"}
        if (index := checkpoint / "model.safetensors.index.json").exists():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        for name in names:
            safe_open(checkpoint / name, "pt")
    except UsageError as error:
        return str(error)
    except (OSError, ValueError, SafetensorError) as error:
        return f"{checkpoint} is not whole: {error}"
    return None


class Stager:
    def __init__(
        self,
        folder: Path,
        run: RunFolder,
        settings: Settings,
        attempt: int,
        report: Callable[[Evaluation], None],
    ) -> None:
        self._folder, self._run, self._settings = folder, run, settings
        self._attempt, self._report = attempt, report
        self._done = {e.step for e in run.evaluations() if e.status == "ok"}
        self._done |= {snapshot.step for snapshot in snapshots(run.spool) if snapshot.has_ended()}
        self._seen: dict[Path, Checkpoint] = {}

    def stage_next(self, *, patient: bool) -> bool:
        """One at a time: links to many would keep the disk space that deleting them should free."""
        for path in checkpoints_in(self._folder):
            if path not in self._seen:
                self._seen[path] = describe_saved(path, self._settings, self._attempt, None)
        for path, checkpoint in sorted(self._seen.items(), key=lambda entry: entry[1].step):
            if checkpoint.step in self._done:
                continue
            problem = problem_with(path) or self._stage(path, checkpoint)
            if problem and patient and _recently_changed(path):
                continue
            self._done.add(checkpoint.step)
            if not problem:
                return True
            reason = problem if path.exists() else f"{path} was deleted before its turn."
            self._report(Evaluation.of(checkpoint, status="skipped", reason=reason))
        return False

    def _stage(self, path: Path, checkpoint: Checkpoint) -> str | None:
        snapshot = Snapshot.of(self._run.spool, checkpoint)
        try:
            snapshot.model.mkdir(parents=True, exist_ok=True)
            for pattern in ("config.json", "model*.safetensors*", "*.py"):
                for file in path.glob(pattern):
                    _link_or_copy(file, snapshot.model / file.name)
            if not (problem := problem_with(snapshot.model)):
                manifest = SnapshotManifest(checkpoint=checkpoint, writers=0, pause_s=0)
                snapshot.write_manifest(manifest, (snapshot.model / "config.json").read_text())
                return None
        except OSError as error:
            problem = f"{path} could not be read: {error}"
        snapshot.remove()
        return problem


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system, or another owner
        shutil.copyfile(source, target)


def _recently_changed(path: Path) -> bool:
    try:
        return time.time() - max(p.stat().st_mtime for p in [path, *path.iterdir()]) < _SETTLED_S
    except OSError:
        return False
