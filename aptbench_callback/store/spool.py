"""Snapshots on their way from the training ranks to the sidecar."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.files import write_atomically
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.versioned import Stored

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
        """The whole checkpoint, once it is assembled or staged."""
        return self.path / "model"

    def write_manifest(self, manifest: SnapshotManifest, config_json: str) -> None:
        write_atomically(self.path / "config.json", config_json)
        manifest.write(self.path / "snapshot.json")

    def manifest(self) -> SnapshotManifest | None:
        path = self.path / "snapshot.json"
        return SnapshotManifest.read_unless_damaged(path) if path.is_file() else None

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

    def failure(self) -> str | None:
        markers = sorted(self.path.glob("rank-*.failed"))
        return markers[0].read_text(encoding="utf-8") if markers else None

    def has_ended(self) -> bool:
        """Whether every rank has left its marker, so that nobody writes here any more."""
        manifest = self.manifest()
        markers = [*self.path.glob("rank-*.done"), *self.path.glob("rank-*.failed")]
        return manifest is not None and len(markers) >= manifest.writers

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def snapshots(spool: Path) -> list[Snapshot]:
    """In step order."""
    matches = ((path, _NAME.fullmatch(path.name)) for path in spool.glob("step-*"))
    return sorted(Snapshot(int(name[1]), int(name[2]), path) for path, name in matches if name)
