"""Snapshots on their way from the training ranks to the sidecar."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.files import Stored, list_names, write_atomically
from aptbench_callback.store.results import Checkpoint

_NAME = re.compile(r"step-(\d+)\.attempt-(\d+)")


class SnapshotManifest(Stored):
    checkpoint: Checkpoint
    writers: int  # the ranks that leave a marker
    pause_s: float


@dataclass(frozen=True, order=True)
class Snapshot:
    """Slices from each rank, the model's config, and a marker from each rank when it has ended."""

    step: int
    attempt: int
    path: Path

    @classmethod
    def of(cls, spool: Path, checkpoint: Checkpoint) -> "Snapshot":
        return cls(checkpoint.step, checkpoint.attempt, spool / checkpoint.name)

    @property
    def model(self) -> Path:
        """The config to load, and for a staged checkpoint its weights too."""
        return self.path / "model"

    def write_manifest(self, manifest: SnapshotManifest, config_json: str) -> None:
        write_atomically(self.path / "config.json", config_json)
        manifest.write(self.path / "snapshot.json")

    def manifest(self) -> SnapshotManifest | None:
        return SnapshotManifest.read_unless_damaged(self.path / "snapshot.json")

    def checkpoint(self) -> Checkpoint:
        if manifest := self.manifest():
            return manifest.checkpoint
        return Checkpoint(step=self.step, attempt=self.attempt)

    def slices_file(self, rank: int, part: int) -> Path:
        return self.path / f"rank-{rank}.part-{part}.safetensors"

    def slices_files(self, rank: int | str = "*") -> list[Path]:
        return sorted(self.path.glob(f"rank-{rank}.part-*.safetensors"))

    def mark_done(self, rank: int) -> None:
        (self.path / f"rank-{rank}.done").touch()

    def mark_failed(self, rank: int, reason: str) -> None:
        for file in self.slices_files(rank):
            file.unlink()  # first, since the disk may be full
        write_atomically(self.path / f"rank-{rank}.failed", reason)

    def markers(self) -> tuple[int, str | None]:
        """How many ranks are done, and why one failed. One listing, however many ranks."""
        names = list_names(self.path)
        failed = min((name for name in names if name.endswith(".failed")), default=None)
        reason = (self.path / failed).read_text("utf-8", errors="replace") if failed else None
        return sum(name.endswith(".done") for name in names), reason

    def is_whole(self) -> bool:
        manifest, (done, failure) = self.manifest(), self.markers()
        return manifest is not None and failure is None and done >= manifest.writers

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def snapshots(spool: Path) -> list[Snapshot]:
    """In step order."""
    found = filter(None, map(_NAME.fullmatch, list_names(spool)))
    return sorted(Snapshot(int(name[1]), int(name[2]), spool / name[0]) for name in found)
