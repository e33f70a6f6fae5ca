"""One rank's part in a snapshot. A fault in copying or writing is kept for `take_failure`."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from aptbench_callback.base.errors import describe
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.spool import Snapshot, SnapshotManifest
from aptbench_callback.training.distributed import Ranks
from aptbench_callback.weights.live_model import DERIVED_FILE, Derived
from aptbench_callback.weights.shards import (
    Average,
    Shard,
    averages,
    find_shards,
    shard_of,
    stored_dtype,
    unwrap,
)
from aptbench_callback.weights.slices import Slice, write_slices

# A power of two, since torch rounds pinned memory up to one.
BUCKET_BYTES = 64 << 20


class Exporter:
    def __init__(
        self,
        model: Any,
        ranks: Ranks,
        *,
        gathers: bool,
        optimizer: Any = None,
        dtype: str | None = None,
    ) -> None:
        """`dtype` is what float32 weights are cast to on the way out."""
        self._model, self._ranks, self._gathers = model, ranks, gathers
        self._optimizer, self._dtype = optimizer, dtype
        # Kept between snapshots: copying into fresh pages takes several times as long.
        self._buckets: list[torch.Tensor] = []
        self._writer: threading.Thread | None = None
        self._failure: str | None = None

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def export(
        self,
        snapshot: Snapshot,
        checkpoint: Checkpoint,
        paused_at: float,
        write_first: Callable[[], None] = lambda: None,
    ) -> None:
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
            described = None
            if self._ranks.rank == 0:
                described = unwrap(self._model).config.to_json_string(), Derived.of(self._model)
            pause_s = time.monotonic() - paused_at
            manifest = SnapshotManifest(checkpoint=checkpoint, writers=writers, pause_s=pause_s)
            self._writer = threading.Thread(
                target=self._write,
                args=(snapshot, slices, manifest, described, write_first),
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
        self._buckets = []

    def _copy(self) -> list[Slice]:
        shards = find_shards(self._model, self._ranks.rank, self._ranks.world)
        averaged, slices = averages(self._optimizer, shards), []
        host, devices = _HostMemory(self._buckets), set()
        for shard in shards:
            if shard.local is None:
                raise RuntimeError(f"the layout of {shard.name} has changed since training began")
            if not len(shard.local):
                continue
            dtype, average = stored_dtype(self._model, shard, self._dtype), averaged.get(shard.name)
            pieces = host.take(len(shard.local), dtype, pinned=shard.local.is_cuda)
            for piece, source in zip(pieces, self._in_pieces(shard, pieces, average), strict=True):
                # A GPU casts faster than the host, and half as many bytes then cross the bus.
                on_gpu = source.is_cuda
                piece.copy_(source.to(dtype) if on_gpu else source, non_blocking=on_gpu)
            devices |= {shard.local.device} if shard.local.is_cuda else set()
            slices.append(Slice(shard.name, shard.shape, shard.offset, pieces, shard.block))
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return slices

    def _in_pieces(
        self, shard: Shard, pieces: Sequence[torch.Tensor], average: Average | None
    ) -> Iterator[torch.Tensor]:
        sizes = [len(piece) for piece in pieces]
        assert shard.local is not None
        if average is None:
            yield from shard.local.split(sizes)
            return
        ends = self._shard_of(shard.name, average).local
        assert ends is not None
        for start, end in zip(shard.local.split(sizes), ends.split(sizes), strict=True):
            yield start.lerp(end.to(start), average.weight)

    def _shard_of(self, name: str, average: Average) -> Shard:
        return shard_of(name, average.end, self._ranks.rank, self._ranks.world)

    def _gather(self, snapshot: Snapshot) -> None:
        """Rank 0 writes it all. Whatever befalls its writes, it stays in step with the others."""
        bucket: list[Slice] = []
        shards = find_shards(self._model, self._ranks.rank, self._ranks.world)
        averaged: dict[str, Average] = {}
        with self._recording_failure():
            averaged = averages(self._optimizer, shards)
        if self._ranks.all_reduce_max(self._failure is not None)[0]:
            self._failure = self._failure or "A rank could not read the optimizer's state."
            return
        for part, shard in enumerate(shards):
            whole = shard.gather()
            if average := averaged.get(shard.name):
                end = self._shard_of(shard.name, average).gather()
                whole = whole.lerp(end.to(whole), average.weight)
            if self._ranks.rank or self._failure:
                continue
            with self._recording_failure():
                dtype = stored_dtype(self._model, shard, self._dtype)
                host = whole.reshape(-1).to("cpu", dtype, copy=True)
                bucket.append(Slice(shard.name, shard.shape, 0, [host]))
                if sum(s.pieces[0].nbytes for s in bucket) >= BUCKET_BYTES or shard is shards[-1]:
                    write_slices(snapshot.slices_file(0, part), bucket)
                    bucket = []

    def _write(
        self,
        snapshot: Snapshot,
        slices: list[Slice],
        manifest: SnapshotManifest,
        described: tuple[str, Derived] | None,
        write_first: Callable[[], None],
    ) -> None:
        rank = self._ranks.rank
        write_first()
        with self._recording_failure():
            snapshot.path.mkdir(parents=True, exist_ok=True)
            if described:
                config, derived = described
                derived.write(snapshot.path / DERIVED_FILE)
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


class _HostMemory:
    """Hands out buckets from end to end, so that a tensor may lie in several."""

    def __init__(self, buckets: list[torch.Tensor]) -> None:
        self._buckets, self._used = buckets, 0

    def take(self, count: int, dtype: torch.dtype, *, pinned: bool) -> list[torch.Tensor]:
        self._used += -self._used % dtype.itemsize
        pieces, end = [], self._used + count * dtype.itemsize
        while self._used < end:
            index, start = divmod(self._used, BUCKET_BYTES)
            if index == len(self._buckets):
                self._buckets.append(_new_bucket(pinned))
            pieces.append(self._buckets[index][start : start + end - self._used].view(dtype))
            self._used += pieces[-1].nbytes
        return pieces


def _new_bucket(pinned: bool) -> torch.Tensor:
    """On the host, though the script may have made its GPU torch's default device."""
    with suppress(RuntimeError):  # the system may limit pinned memory
        return torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    return torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu")
