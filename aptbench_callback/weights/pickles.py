"""Reads the pickles in a checkpoint without running them, and without loading their tensors.

No name in a pickle is ever imported. Each name on a fixed list stands for a plain container, a
dtype or an inert record, and any other is refused.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from aptbench_callback.base.errors import EvaluationError

_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# What trainers save beside the weights.
_RECORDS = {
    "builtins": "getattr",  # how some Pythons pickle a member of an enum
    "_codecs": "encode",
    "argparse": "Namespace",
    "collections": "Counter",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "torch": "device",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler LossScaleProfile",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
}


class Record:
    """Stands for an object of an allowed class. It keeps the pickled state, and does nothing."""

    state: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class StoredTensor(NamedTuple):
    """Where a tensor's numbers lie."""

    path: Path
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    content: object  # equal for tensors that begin at one place in equal storages

    @property
    def span(self) -> int:
        """How many numbers lie between its first and its last, both included."""
        steps = zip(self.shape, self.stride, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)

    def narrow(self, start: int, length: int) -> "StoredTensor":
        """Along the first dimension."""
        if start + length > self.shape[0]:
            raise ValueError(f"a tensor in {self.path.name} is too short")
        return self._replace(
            position=self.position + start * self.stride[0] * self.dtype.itemsize,
            shape=(length, *self.shape[1:]),
            content=(self.content, start),
        )


class _Storage(NamedTuple):
    path: Path
    position: int
    size: int
    crc: int
    dtype: torch.dtype


def _tensor(storage: _Storage, offset: int, shape: Any, stride: Any, *rest: Any) -> StoredTensor:
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
    start = offset * dtype.itemsize
    content = storage.crc or (storage.path, storage.position), start
    tensor = StoredTensor(
        storage.path, storage.position + start, dtype, tuple(shape), tuple(stride), content
    )
    end = start + tensor.span * dtype.itemsize
    if min([offset, *shape, *stride]) < 0 or (tensor.span and end > storage.size):
        raise ValueError("a tensor lies outside its storage")
    return tensor


_ALLOWED: dict[str, Any] = {
    **{f"{module}.{name}": Record for module, names in _RECORDS.items() for name in names.split()},
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch.Tensor": Record,
    "torch.nn.parameter.Parameter": Record,
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda _, __, arguments, ___: _tensor(*arguments),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path, storage: Callable[..., _Storage] | None) -> None:
        super().__init__(io.BytesIO(data))
        self._path, self._storage = path, storage

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full not in _ALLOWED:
            raise EvaluationError(
                f"{self._path.name} is refused: it holds a pickled {full!r}, and loading that "
                "could run code. If you trust the checkpoint, give its converter with --convert."
            )
        return _ALLOWED[full]

    def persistent_load(self, saved: Any) -> _Storage:
        if self._storage is None:
            raise ValueError("it refers to a storage")
        return self._storage(*saved[1:3])


def read_pickle(path: Path, content: bytes | None = None) -> Any:
    return _Unpickler(path.read_bytes() if content is None else content, path, None).load()


def read_saved(path: Path, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote to a file or a part of one, with a StoredTensor for each tensor."""
    with path.open("rb") as file:
        part = file if length is None else _Part(file, start, length)
        try:
            archive = zipfile.ZipFile(part)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path.name} is cut short, or is not from torch.save") from error
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "byteorder" in records and records["byteorder"].file_size != len("little"):
            raise ValueError(f"{path.name} is big-endian")

        def place(name: str) -> tuple[int, int]:
            if (info := records[name]).compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{path.name} is compressed")
            file.seek(start + info.header_offset + 26)  # the lengths of its name and its padding
            skipped = sum(struct.unpack("<HH", file.read(4)))
            return file.tell() + skipped, info.file_size

        def storage(dtype: torch.dtype, key: str) -> _Storage:
            return _Storage(path, *place(f"data/{key}"), records[f"data/{key}"].CRC, dtype)

        position, size = place("data.pkl")
        file.seek(position)
        return _Unpickler(file.read(size), path, storage).load()


class _Part(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._end = file, start, start + length

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))
