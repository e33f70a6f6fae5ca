"""The files of a snapshot: runs of flattened tensors, each with its name, shape and offset."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from aptbench_callback.base.errors import EvaluationError


@dataclass(frozen=True)
class Slice:
    name: str
    shape: tuple[int, ...]
    offset: int
    data: torch.Tensor  # flat, in host memory


def write_slices(path: Path, slices: Sequence[Slice]) -> None:
    places = {s.name: {"shape": s.shape, "offset": s.offset, "crc32": _crc(s.data)} for s in slices}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({s.name: s.data for s in slices}, path, metadata={"slices": json.dumps(places)})


class SliceReader:
    """Joins one tensor at a time, and refuses any that is not exactly what the ranks wrote."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: defaultdict[str, list[tuple[int, int, Any]]] = defaultdict(list)
        for path in files:
            try:
                file = safe_open(path, "pt")
                places = json.loads(file.metadata()["slices"])
            except (SafetensorError, OSError, ValueError) as error:
                raise _torn(f"{path.name} cannot be read ({error})") from error
            for name, place in places.items():
                self.shapes[name] = tuple(place["shape"])
                self._places[name].append((place["offset"], place["crc32"], file))

    def join(self, name: str) -> torch.Tensor:
        size, filled = math.prod(self.shapes[name]), 0
        whole = None
        for offset, crc, file in sorted(self._places[name], key=lambda place: place[0]):
            data = file.get_tensor(name)
            if _crc(data) != crc:
                raise _torn(f"a slice of {name} does not match its checksum")
            if offset > filled:
                break
            whole = torch.empty(size, dtype=data.dtype) if whole is None else whole
            whole[offset : offset + len(data)] = data
            filled = max(filled, offset + len(data))
        if whole is None or filled < size:
            raise _torn(f"part of {name} is missing")
        return whole.view(self.shapes[name])


def _crc(data: torch.Tensor) -> int:
    return zlib.crc32(data.view(torch.uint8).numpy())


def _torn(problem: str) -> EvaluationError:
    return EvaluationError(f"The snapshot is torn: {problem}.")
