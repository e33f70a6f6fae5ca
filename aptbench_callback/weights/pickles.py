"""Loads the pickles in a checkpoint, and refuses any that could run code."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from aptbench_callback.base.errors import EvaluationError, describe

# What trainers save beside the weights. It is never imported: a Record takes its place.
_RECORDS = {
    "builtins": "getattr",  # how some Pythons pickle a member of an enum
    "argparse": "Namespace",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "deepspeed.runtime.fp16.loss_scaler": "LossScaler DynamicLossScaler LossScaleProfile",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
}
# The plain data in a .metadata, which `torch.load` cannot read.
_METADATA = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata _MEM_FORMAT_ENCODING",
}


class Record:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _METADATA.get(module, "").split():
            return super().find_class(module, name)
        if name in _RECORDS.get(module, "").split():
            return Record
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # in torch's words


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except EvaluationError:
        raise
    except Exception as error:  # a damaged pickle can make anything of any value
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise EvaluationError(
                f"The checkpoint is refused: it holds a pickled {refused[1]!r}, and loading that "
                "could run code. If you trust the checkpoint, give its converter with --convert."
            ) from None
        cause = str(error) if type(error) is ValueError else describe(error)
        raise EvaluationError(f"The checkpoint is not whole, or is damaged: {cause}.") from error


@reading()
def load_metadata(content: bytes) -> Any:
    """The index of a torch.distributed checkpoint."""
    return _MetadataUnpickler(io.BytesIO(content)).load()


@reading()
def load_saved(path: Path) -> Any:
    """What `torch.save` wrote. Its tensors are read from the file as they are used."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name} is cut short, or is not from torch.save")
    names = [f"{module}.{name}" for module, names in _RECORDS.items() for name in names.split()]
    with torch.serialization.safe_globals([(Record, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
