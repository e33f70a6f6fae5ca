"""One rank's part in a snapshot. A fault in copying or writing is kept for `take_failure`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from aptbench_callback.base.errors import describe
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.weights.shards import find_shards, unwrap
from aptbench_callback.weights.slices import Slice, write_slices

BUCKET_BYTES = 256 << 20


class Exporter:
    def __init__(self, model: Any, ranks: Ranks, *, gathers: bool) -> None:
        self._model, self._ranks, self._gathers = model, ranks, gathers
        # Kept between snapshots: copying into fresh pages takes several times as long.
        self._host: dict[str, torch.Tensor] = {}
        self._writer: threading.Thread | None = None
        self._failure: str | None = None

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def export(self, snapshot: Snapshot, checkpoint: Checkpoint, paused_at: float) -> None:
        """Must not be called while any rank is busy."""
        self._failure = None
        slices: list[Slice] = []
        if self._gathers:
            self._gather(snapshot)
        else:
            with self._recording_failure():
                slices = self._copy()
        writers = 1 if self._gathers else self._ranks.world
        if self._ranks.rank >= writers:
            return
        with self._recording_failure():
            config = unwrap(self._model).config.to_json_string() if self._ranks.rank == 0 else None
            pause_s = time.monotonic() - paused_at
            manifest = SnapshotManifest(checkpoint=checkpoint, writers=writers, pause_s=pause_s)
            self._writer = threading.Thread(
                target=self._write,
                args=(snapshot, slices, manifest, config),
                name="aptbench-writer",
                daemon=True,
            )
            self._writer.start()

    def take_failure(self) -> str | None:
        """Why the last export failed, once it has ended."""
        if self.busy:
            return None
        failure, self._failure = self._failure, None
        return failure

    def close(self, timeout_s: float) -> None:
        if self.busy and self._writer:
            self._writer.join(timeout_s)
        self._host = {}

    def _copy(self) -> list[Slice]:
        slices = []
        for shard in find_shards(self._model, self._ranks.rank, self._ranks.world):
            if shard.local is None:
                raise RuntimeError(f"the layout of {shard.name} has changed since training began")
            if len(shard.local):
                host = self._host.get(shard.name)
                if host is None or (host.shape, host.dtype) != (shard.local.shape, shard.dtype):
                    host = self._host[shard.name] = torch.empty_like(shard.local, device="cpu")
                slices.append(Slice(shard.name, shard.shape, shard.offset, host.copy_(shard.local)))
        return slices

    def _gather(self, snapshot: Snapshot) -> None:
        """Rank 0 writes it all. Whatever befalls its writes, it stays in step with the others."""
        bucket: list[Slice] = []
        shards = find_shards(self._model, self._ranks.rank, self._ranks.world)
        for part, shard in enumerate(shards):
            whole = shard.gather()
            if self._ranks.rank or self._failure:
                continue
            with self._recording_failure():
                bucket.append(
                    Slice(shard.name, shard.shape, 0, whole.reshape(-1).to("cpu", copy=True))
                )
                if sum(s.data.nbytes for s in bucket) >= BUCKET_BYTES or shard is shards[-1]:
                    write_slices(snapshot.slices_file(0, part), bucket)
                    bucket = []

    def _write(
        self,
        snapshot: Snapshot,
        slices: list[Slice],
        manifest: SnapshotManifest,
        config: str | None,
    ) -> None:
        rank = self._ranks.rank
        with self._recording_failure():
            snapshot.path.mkdir(parents=True, exist_ok=True)
            if config:
                snapshot.write_manifest(manifest, config)
            if slices:
                write_slices(snapshot.slices_file(rank, 0), slices)
            if not self._failure:
                snapshot.mark_done(rank)
        if self._failure:
            with suppress(OSError):  # then rank 0 hears of it when the ranks next meet
                snapshot.mark_failed(rank, self._failure)

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"Rank {self._ranks.rank} could not export its weights: {describe(error)}"
            self._failure = self._failure or reason
