"""Safetensors files. Those of a snapshot hold slices of tensors, with checksums.

A slice is a run of the flattened tensor, or a block: some ranges of each of its dimensions.

The files are written and read in pieces, which the safetensors library cannot do: it would hold
every file mapped and open, and count it against this process's memory.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32  # five times as fast as zlib's

from aptbench_callback.base.errors import EvaluationError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # the format's own limit
_CHUNK_BYTES = 2 << 20  # checked while it is still in the processor's cache
_OPEN_FILES = 8

# For each dimension, the start and stop of each range.
Block = Sequence[Sequence[tuple[int, int]]]


def block_shape(block: Block) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in ranges) for ranges in block)


@dataclass(frozen=True)
class Slice:
    name: str
    shape: tuple[int, ...]
    offset: int
    pieces: Sequence[torch.Tensor]  # flat, in host memory, one after another
    block: Block | None = None  # in place of the offset


def write_slices(path: Path, slices: Sequence[Slice]) -> None:
    header: dict[str, Any] = {}
    places, end = {}, 0
    slices = sorted(slices, key=lambda s: -s.pieces[0].itemsize)  # which keeps each one aligned
    for s in slices:
        crc, start = 0, end
        for piece in s.pieces:
            crc, end = crc32(_bytes(piece), crc), end + piece.nbytes
        where = {"block": s.block} if s.block else {"offset": s.offset}
        places[s.name] = {"shape": s.shape, **where, "crc32": crc}
        header[s.name] = {
            "dtype": _CODES[s.pieces[0].dtype],
            "shape": [sum(map(len, s.pieces))],
            "data_offsets": [start, end],
        }
    text = json.dumps(header | {"__metadata__": {"slices": json.dumps(places)}}).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(_bytes(piece) for s in slices for piece in s.pieces)


class _Run(NamedTuple):
    offset: int  # in the flattened tensor
    length: int
    crc: int | None
    path: Path
    position: int  # in the file
    block: Block = ()


class TensorReader:
    """Reads the tensors of a checkpoint, or joins those of a snapshot from the ranks' slices."""

    def __init__(
        self, files: Sequence[Path], *, sliced: bool, progress: Callable[[], None] = lambda: None
    ) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._runs: defaultdict[str, list[_Run]] = defaultdict(list)
        self._sliced = sliced
        for path in files:
            try:
                self._read_header(path)
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                raise self._damaged(f"{path.name} cannot be read ({error})") from error
            progress()
        for name in self._runs:
            self._check_coverage(name)

    def read(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Fills contiguous tensors of any type, on any device. Refuses a bad checksum or a NaN."""
        by_file = defaultdict(list)
        for name in targets:
            for run in self._runs[name]:
                by_file[run.path].append((name, run))

        @torch.inference_mode()  # the targets may be from that mode, which is each thread's own
        def read_part(path: Path, part: int) -> None:
            try:
                with path.open("rb") as file:
                    for name, run in by_file[path][part::parts]:
                        if run.block:
                            self._read_block(file, name, run, targets[name])
                        else:
                            self._read_run(file, name, run, targets[name].view(-1))
            except OSError as error:
                raise self._damaged(f"{path.name} cannot be read ({error})") from error

        # A shared file system is slow to open a file, so threads share one only if there are few.
        parts = max(1, _OPEN_FILES // max(1, len(by_file)))
        jobs = [(path, part) for path in by_file for part in range(min(parts, len(by_file[path])))]
        with ThreadPoolExecutor(_OPEN_FILES) as pool:
            list(pool.map(lambda job: read_part(*job), jobs))

    def _read_header(self, path: Path) -> None:
        with path.open("rb") as file:
            start, size = 8 + int.from_bytes(file.read(8), "little"), path.stat().st_size
            if start > min(size, _LONGEST_HEADER):
                raise ValueError("it is cut short, or is no safetensors file")
            header = json.loads(file.read(start - 8))
        metadata = header.pop("__metadata__", None)
        places = json.loads(metadata["slices"]) if self._sliced else {}
        for name, entry in header.items():
            place = places[name] if self._sliced else {"shape": entry["shape"], "offset": 0}
            first, end = entry["data_offsets"]
            if start + end > size:
                raise ValueError("it is cut short")
            # A type that only a quantizer knows is passed on as bytes.
            shape, dtype = tuple(place["shape"]), _DTYPES.get(entry["dtype"], torch.uint8)
            known = self.shapes.setdefault(name, shape), self.dtypes.setdefault(name, dtype)
            if known != (shape, dtype):
                raise ValueError(f"another file gives {name} another shape or type")
            length = (end - first) // dtype.itemsize
            block = tuple(tuple(map(tuple, ranges)) for ranges in place.get("block", ()))
            if block and (len(block) != len(shape) or math.prod(block_shape(block)) != length):
                raise ValueError(f"a slice of {name} does not fill its block")
            offset = 0 if block else place["offset"]
            run = _Run(offset, length, place.get("crc32"), path, start + first, block)
            self._runs[name].append(run)

    def _check_coverage(self, name: str) -> None:
        """Each number must come from exactly one place."""
        runs = self._runs[name]
        if self._sliced:  # replicas may write the very same slice
            runs = list({(r.offset, r.length, r.block, r.crc): r for r in runs}.values())
        runs = self._runs[name] = sorted(runs)
        if all(run.block for run in runs):
            self._check_blocks(name, [run.block for run in runs])
            return
        filled = 0
        for before, run in zip([runs[0], *runs], runs, strict=False):
            if run.offset < filled or run.block:
                raise self._damaged(f"{before.path.name} and {run.path.name} overlap in {name}")
            if run.offset > filled:
                break
            filled += run.length
        if filled != (size := math.prod(self.shapes[name])):
            raise self._damaged(f"part of {name} is {'missing' if filled < size else 'surplus'}")

    def _check_blocks(self, name: str, blocks: Sequence[Block]) -> None:
        """Counts the blocks over each cell of the grid that their edges make."""
        grid = []
        for size, *in_blocks in zip(self.shapes[name], *blocks, strict=True):
            edges = {0, size, *(edge for ranges in in_blocks for own in ranges for edge in own)}
            if (min(edges), max(edges)) != (0, size):
                raise self._damaged(f"part of {name} is surplus")
            grid.append({edge: cell for cell, edge in enumerate(sorted(edges))})
        counts = np.zeros([len(cells) - 1 for cells in grid], dtype=int)
        for box in (box for block in blocks for box in product(*block)):
            counts[tuple(slice(c[a], c[b]) for c, (a, b) in zip(grid, box, strict=True))] += 1
        if (counts > 1).any():
            raise self._damaged(f"two slices overlap in {name}")
        if not counts.all():
            raise self._damaged(f"part of {name} is missing")

    def _read_block(self, file: BinaryIO, name: str, run: _Run, target: torch.Tensor) -> None:
        stored = torch.empty(block_shape(run.block), dtype=self.dtypes[name])
        self._read_run(file, name, run, stored.view(-1))
        in_target = [[slice(*own) for own in ranges] for ranges in run.block]
        ends = [accumulate((b - a for a, b in ranges), initial=0) for ranges in run.block]
        in_stored = [[slice(*own) for own in pairwise(edges)] for edges in ends]
        for to, source in zip(product(*in_target), product(*in_stored), strict=True):
            target.view(self.shapes[name])[to] = stored[source]

    def _read_run(self, file: BinaryIO, name: str, run: _Run, flat: torch.Tensor) -> None:
        dtype, crc, finite = self.dtypes[name], 0, True
        chunks = flat[run.offset :][: run.length].split(_CHUNK_BYTES // dtype.itemsize)
        direct = flat.dtype == dtype and flat.device.type == "cpu"
        scratch = None if direct else torch.empty(len(chunks[0]), dtype=dtype)
        file.seek(run.position)
        for chunk in filter(len, chunks):
            data = chunk if scratch is None else scratch[: len(chunk)]
            if file.readinto(raw := _bytes(data)) < len(raw):  # type: ignore[attr-defined]
                raise OSError("it is cut short")
            crc = crc32(raw, crc)
            # A sum is quick, but may overflow.
            if dtype.is_floating_point and dtype.itemsize > 1 and not data.sum().isfinite():
                finite = finite and bool(data.isfinite().all())
            if scratch is not None:
                chunk.copy_(data)
        if run.crc not in (None, crc):
            raise self._damaged(f"a slice of {name} does not match its checksum")
        if not finite:
            raise EvaluationError(f"The weights hold NaN or infinity, in {name}.")

    def _damaged(self, problem: str) -> EvaluationError:
        what = "The snapshot is torn" if self._sliced else "The checkpoint is damaged"
        return EvaluationError(f"{what}: {problem}.")


def _bytes(data: torch.Tensor) -> memoryview:
    return data.view(torch.uint8).numpy().data
