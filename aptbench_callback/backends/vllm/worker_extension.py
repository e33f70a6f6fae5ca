"""Runs inside vLLM's workers: loads weights a layer at a time, and checks what is then served.

The server gets a copy of this file on its PYTHONPATH, so it imports only torch and vLLM.
"""

import mmap
import os
import queue
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

_COLUMNS = 16  # of each matrix are compared, in every row
_CHUNK = 1 << 22

Place = tuple[Any, str]  # a module, and the name of a tensor in it


class WeightReceiver:
    """vLLM adds these methods to its worker. They raise, since only one replica's reply is sent."""

    model_runner: Any
    device: Any
    reload_weights: Any
    _aptbench: "_Loader | None" = None

    def aptbench_begin(self) -> None:
        self._aptbench = self._aptbench or _Loader(self)
        self._aptbench.begin()

    def aptbench_layer(self, path: str, tensors: list[dict[str, Any]]) -> None:
        assert self._aptbench
        self._aptbench.put(_read_layer(path, tensors))

    def aptbench_finish(self) -> None:
        assert self._aptbench
        self._aptbench.finish()


def _read_layer(path: str, tensors: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    with open(path, "rb") as file:  # noqa: PTH123
        if "crc32" in tensors[0]:  # on a disk, and deleted while vLLM may still hold a tensor
            data: Any = bytearray(os.fstat(file.fileno()).st_size)
            file.readinto(data)
        else:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    raw, layer = torch.frombuffer(data, dtype=torch.uint8), {}
    for entry in tensors:
        part = raw[entry["start"] : entry["end"]]
        if "crc32" in entry and zlib.crc32(part.numpy()) != entry["crc32"]:
            raise RuntimeError(f"{entry['name']} was damaged on its way through {path}")
        layer[entry["name"]] = part.view(getattr(torch, entry["dtype"])).view(entry["shape"])
    return layer


class _Loader:
    """`reload_weights` pulls from an iterator and calls push, so it runs on a thread."""

    def __init__(self, worker: WeightReceiver) -> None:
        self._worker, self._model = worker, worker.model_runner.get_model()
        self._thread = ThreadPoolExecutor(1)
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in self._model.named_modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and name not in module._non_persistent_buffers_set
        }
        # A tied head has no tensor of its own in the stream. It must serve the embeddings.
        tied = defaultdict(list)
        for place in self._places.values():
            tied[id(getattr(*place))].append(place)
        self._same = {place: places for places in tied.values() for place in places}
        for module, name in self._places.values():  # latent attention derives these from a weight
            if name.startswith("W_") and hasattr(module, "kv_b_proj"):
                self._same[module, name] = [(module.kv_b_proj, "weight")]
        self._quantized = worker.model_runner.vllm_config.quant_config is not None
        # By name, as the last load left them. Before the first, vLLM serves random weights.
        self._served = {name: _served(*place) for name, place in self._places.items()}
        self._written: dict[str, int] = {}
        self._counts: dict[str, int] = {}
        self._exact: set[str] = set()

    def begin(self) -> None:
        self._layers: queue.SimpleQueue[dict[str, torch.Tensor] | None] = queue.SimpleQueue()
        self._taken: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._writes = _Writes(list(self._places.values()))
        self._loading = self._thread.submit(self._load)
        self._loading.add_done_callback(self._taken.put)

    def put(self, layer: dict[str, torch.Tensor]) -> None:
        self._layers.put(layer)
        if self._taken.get() is self._loading:
            self._loading.result()
            raise RuntimeError("it stopped reading the weights before their end")

    def finish(self) -> None:
        self._layers.put(None)
        self._loading.result()
        self._check()

    def _load(self) -> None:
        on_gpu = self._worker.device.type != "cpu"
        if on_gpu:
            torch.accelerator.set_device_index(self._worker.device.index)
        else:  # vLLM packs experts for its CPU kernel only when it builds that kernel
            for module in self._model.modules():
                if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                    module.quant_method.moe_kernel = None
        with (
            register_module_parameter_registration_hook(self._writes.watch),
            register_module_buffer_registration_hook(self._writes.watch),
            torch.no_grad(),
            self._writes,
        ):
            self._worker.reload_weights(weights_iterator=self._stream())
        self._writes.settle()
        if on_gpu:
            torch.accelerator.synchronize()

    def _stream(self) -> Iterator[tuple[str, torch.Tensor]]:
        while (layer := self._layers.get()) is not None:
            self._writes.sent.update(filter(None, map(_address, layer.values())))
            for name in list(layer):
                yield name, layer.pop(name)
            self._writes.settle()
            self._taken.put(None)

    def _check(self) -> None:
        served, written, counts, writes = {}, {}, {}, self._writes
        for name, place in self._places.items():
            source = next((p for p in self._same[place] if p in writes.checksums), None)
            if source is None:
                required = place[1] in place[0]._parameters and not self._quantized
                if required or name in self._counts:
                    raise RuntimeError(f"{name} was not loaded")
                continue
            counts[name] = sum(writes.regions[source].values())
            # Stacked experts and quantized weights may be padded: the first load sets their count.
            least = 1 if self._quantized else writes.sizes[source]
            if counts[name] < self._counts.get(name, least):
                raise RuntimeError(f"only part of {name} was loaded")
            served[name], written[name] = _served(*place), writes.checksums[source]
            if served[name] in (None, written[name]):
                continue
            # vLLM quantizes or converts this one. Its bits must change when the snapshot's do.
            stale = served[name] == self._served[name] and written[name] != self._written.get(name)
            if stale or name in self._exact:
                raise RuntimeError(f"{name} does not hold the bits that were sent")
        self._exact = {name for name in served if served[name] == written[name]}
        self._served, self._written, self._counts = self._served | served, written, counts


class _Writes(TorchDispatchMode):
    """Records what vLLM's loaders write of the sent tensors, once sharded and fused.

    vLLM loads a module into fresh tensors, and then moves them to where its kernels read. Only
    writes to the tensor that a module holds at that moment count, which leaves that move out.
    """

    def __init__(self, places: list[Place]) -> None:
        super().__init__()
        self.regions: defaultdict[Place, dict[Any, int]] = defaultdict(dict)
        self.checksums: dict[Place, int] = {}
        self.sizes: dict[Place, int] = {}
        self.sent: set[int] = set()  # addresses of this load's tensors, and of what is made of them
        self._owners: defaultdict[int, list[Place]] = defaultdict(list)
        self._unsettled: dict[Place, torch.Tensor] = {}
        for place in places:
            self.watch(*place, getattr(*place))

    def watch(self, module: Any, name: str, tensor: torch.Tensor | None) -> None:
        if address := _address(tensor):
            self._owners[address].append((module, name))

    def settle(self) -> None:
        while self._unsettled:
            place, tensor = self._unsettled.popitem()
            self.checksums[place] = _checksum(_columns(tensor) if tensor.ndim == 2 else tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [_address(value) for value in tree_leaves(args) if isinstance(value, torch.Tensor)]
        if func._schema.is_mutable and inputs and (address := _address(args[0])):
            owners = (p for p in self._owners[address] if _address(getattr(*p, None)) == address)
            sources = set(inputs[1:])  # none, where it fills padding
            is_new = not sources or not self.sent.isdisjoint(sources - {address})
            if is_new and (place := next(owners, None)):
                self._record(place, args[0])
        result = func(*args, **kwargs or {})
        if not self.sent.isdisjoint(inputs):
            self.sent.update(filter(None, map(_address, tree_leaves(result))))
        return result

    def _record(self, place: Place, part: torch.Tensor) -> None:
        if any(module is not place[0] for module, _ in self._unsettled):
            self.settle()
        self._unsettled[place] = whole = getattr(*place).data
        self.regions[place][part.storage_offset(), part.shape] = part.numel()
        unpadded = getattr(getattr(*place), "weight_loader_numel", whole.numel())
        self.sizes[place] = unpadded if whole.ndim <= 2 else 1


def _address(tensor: Any) -> int:
    real = isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.numel()
    return tensor.untyped_storage().data_ptr() if real else 0


@torch.no_grad()
def _served(module: Any, name: str) -> int | None:
    """A checksum of what the kernels use, or None where vLLM keeps it out of reach."""
    tensor = getattr(module, name)
    if name == "weight" and isinstance(module, LinearBase | ParallelLMHead) and tensor.ndim < 3:
        # The kernel may hold a copy of its own. One-hot inputs give its columns, unrounded.
        width = getattr(module, "input_size_per_partition", None)
        width = width or getattr(module, "input_size", None) or module.embedding_dim
        picked = _columns(torch.arange(width, device=tensor.device)[None])[0]
        one_hot = torch.nn.functional.one_hot(picked, width).to(module.params_dtype)
        return _checksum(module.quant_method.apply(module, one_hot, None))
    if not tensor.numel():
        return None
    return _checksum(_columns(tensor) if tensor.ndim == 2 else tensor)


def _columns(matrix: torch.Tensor) -> torch.Tensor:
    return matrix[:, :: max(1, matrix.shape[1] // _COLUMNS)]


def _checksum(tensor: torch.Tensor) -> int:
    """Of the values' bits. Their order, zero padding and a wider dtype leave it as it is."""
    total = 0
    for chunk in tensor.reshape(-1).split(_CHUNK):
        bits = (chunk.float() + 0.0).view(torch.int32).long()  # adding turns -0 into 0
        total += int((bits * bits).sum())
    return total % (1 << 64)
