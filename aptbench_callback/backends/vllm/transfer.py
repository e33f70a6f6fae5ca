"""Streams weights into a running vLLM, and returns once it serves them and nothing older."""

import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from aptbench_callback.backends.vllm.server import VllmServer
from aptbench_callback.base.errors import BackendError

_MAPPINGS = 64  # each holds a file descriptor, and a layer can have a thousand experts' tensors

Layers = Callable[[Callable[..., torch.Tensor]], Iterable[dict[str, torch.Tensor]]]


def swap_weights(server: VllmServer, layers: Layers, progress: Callable[[], None]) -> None:
    """`layers` takes a stand-in for `torch.empty`, whose tensors reach vLLM without a copy."""
    with closing(_LayerFile(server.shared_folder)) as file:
        server.call_workers("aptbench_begin")
        for layer in layers(file.empty):
            tensors = [file.add(name, layer.pop(name)) for name in list(layer)]
            if tensors:
                server.call_workers("aptbench_layer", path=file.path, tensors=tensors)
            file.renew()
            progress()
    server.call_workers("aptbench_finish")
    server.clear_cache()


def check_cache_salt(server: VllmServer) -> None:
    """A prompt that was just cached must be out of reach under a new salt."""
    prompt = [0] * min(server.block_tokens + 1, server.window - 1)
    server.generate(prompt, 0)
    server.renew_cache_salt()
    details = server.generate(prompt, 0)["usage"]["prompt_tokens_details"]
    if details and details["cached_tokens"]:
        raise BackendError("vLLM ignores cache_salt, so it could score with earlier weights.")


class _LayerFile:
    """One layer in shared memory, or in `folder` when other nodes must read it.

    Each layer gets a new file, since vLLM may still hold tensors of the one before.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._open()

    def empty(self, size: Any, *, dtype: torch.dtype) -> torch.Tensor:
        shape = torch.empty(size, dtype=dtype, device="meta")
        if self._folder or not shape.numel() or len(self._mapped) >= _MAPPINGS:
            return torch.empty(size, dtype=dtype)
        start = self._reserve(shape.nbytes)
        memory = mmap.mmap(self._file.fileno(), shape.nbytes, offset=start)
        tensor = torch.frombuffer(memory, dtype=dtype).view(shape.shape)
        self._mapped[tensor.data_ptr()] = start, memory
        return tensor

    def add(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        """Returns where the tensor lies in the file, and copies it there if it lies elsewhere."""
        entry = {"name": name, "dtype": str(tensor.dtype).split(".")[1], "shape": tensor.shape}
        base = tensor.untyped_storage().data_ptr()
        if base in self._mapped and tensor.is_contiguous():
            start = self._mapped[base][0] + tensor.data_ptr() - base
        else:
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            self._file.seek(start := self._reserve(tensor.nbytes))
            self._file.write(data)
            self._file.flush()
            if self._folder:
                os.fsync(self._file.fileno())
                entry["crc32"] = zlib.crc32(data)
        return entry | {"start": start, "end": start + tensor.nbytes}

    def renew(self) -> None:
        self.close()
        self._open()

    def close(self) -> None:
        self._file.close()

    def _open(self) -> None:
        self._size = 0
        self._mapped: dict[int, tuple[int, mmap.mmap]] = {}
        self._file: Any
        if self._folder or not hasattr(os, "memfd_create"):
            self._file = tempfile.NamedTemporaryFile(prefix="layer-", dir=self._folder)  # noqa: SIM115
            self.path = self._file.name
        else:  # unlike /dev/shm, this has no small quota in containers, and a kill leaks nothing
            self._file = os.fdopen(os.memfd_create("aptbench-layer"), "r+b")
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def _reserve(self, count: int) -> int:
        start = self._size
        self._size += count + -count % mmap.ALLOCATIONGRANULARITY
        self._file.truncate(self._size)
        return start
