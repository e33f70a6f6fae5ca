"""A weight-transfer engine for vLLM: loads weights a layer at a time, and checks what is served.

The server gets a copy of this file on its PYTHONPATH, so it imports only torch and vLLM.
"""

import mmap
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

_COLUMNS = 8  # at each end of every row of a matrix are compared
_CHUNK = 1 << 22

Place = tuple[Any, str]  # a module, and the name of a tensor in it


class Extension:
    """Naming it makes each worker import this file, which registers the engine."""


class LayerEngine(WeightTransferEngine):
    """Its checks raise, since only one replica's reply is sent.

    During an update a module's tensors are on the meta device. Once all their parts have come,
    vLLM loads them into fresh tensors, and then moves those to where its kernels read.
    """

    init_info_cls = update_info_cls = dict

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._places = {
            name: (self.model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in self.model.state_dict()
        }
        # A tied head has no tensor of its own in the stream. It must serve the embeddings.
        tied = defaultdict(list)
        for place in self._places.values():
            tied[id(getattr(*place))].append(place)
        self._same = {place: places for places in tied.values() for place in places}
        for module, name in self._places.values():  # latent attention derives these from a weight
            if name.startswith("W_") and hasattr(module, "kv_b_proj"):
                self._same[module, name] = [(module.kv_b_proj, "weight")]
        self._quantized = self.vllm_config.quant_config is not None
        # By name, as the last update left them. Before the first, vLLM serves random weights.
        self._served = {name: _served(*place) for name, place in self._places.items()}
        self._loaded: dict[str, int] = {}
        self._padding: dict[str, int] | None = None
        self._loaded_as_sent: set[str] = set()
        self._served_as_loaded: set[str] = set()

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def shutdown(self) -> None:
        pass

    def start_weight_update(self) -> None:
        self._sent: set[int] = set()
        self._fresh: dict[Place, torch.Tensor] = {}
        self._checksums: dict[Place, int] = {}
        if self.device.type == "cpu":  # vLLM packs experts for its kernel only as it builds that
            for module in self.model.modules():
                if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                    module.quant_method.moe_kernel = None
        start_reload(self.model)
        # Biases are loaded where they lie. No snapshot holds NaN, so it marks what is left out.
        self._in_place = [p for p in self.model.parameters() if not p.is_meta]
        for tensor in filter(torch.is_floating_point, self._in_place):
            tensor.data.fill_(torch.nan)

    @torch.no_grad()
    def receive_weights(self, update_info: dict[str, Any]) -> None:
        with _mapped(**update_info) as layer, self._watching():
            self._sent.update(  # vLLM may round a float32 tensor
                _checksum(tensor.to(dtype))
                for tensor in layer.values()
                for dtype in {tensor.dtype, self.model_config.dtype}
                if tensor.ndim < 3
            )
            self.model.load_weights(layer.items())

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        lacking = {name: _lacking(module) for name, module in self.model.named_modules()}
        with self._watching():
            finish_reload(self.model, self.model_config, self.device)
        self._check_whole(lacking)
        self._check_bits()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Takes a checksum of each fresh tensor, once vLLM has gone on to another module."""

        def settle() -> None:
            self._checksums |= {place: _checksum(fresh) for place, fresh in self._fresh.items()}
            self._fresh.clear()

        def watch(module: Any, name: str, tensor: torch.Tensor | None) -> None:
            was_meta = getattr(getattr(module, name, None), "is_meta", False)
            if was_meta and tensor is not None and not tensor.is_meta:
                if any(other is not module for other, _ in self._fresh):
                    settle()
                self._fresh[module, name] = tensor.data

        with (
            register_module_parameter_registration_hook(watch),
            register_module_buffer_registration_hook(watch),
        ):
            yield
        settle()

    def _check_whole(self, lacking: dict[str, int]) -> None:
        if self._padding is None:  # only the first update tells how much of these is padding
            self._padding = {
                name: lacking[name]
                for name, module in self.model.named_modules()
                if self._quantized or any(p.ndim > 2 for p in module.parameters(recurse=False))
            }
        for name, count in lacking.items():
            if count > self._padding.get(name, 0):
                raise RuntimeError(f"only part of {name} was loaded")
        in_place = {id(tensor) for tensor in self._in_place}
        for name, place in self._places.items():
            if id(tensor := getattr(*place)) in in_place:
                missing = bool(tensor.isnan().any())
            else:
                learned = isinstance(tensor, torch.nn.Parameter) and not self._quantized
                required = learned or name in self._loaded
                missing = required and self._checksums.keys().isdisjoint(self._same[place])
            if missing:
                raise RuntimeError(f"{name} was not loaded")

    def _check_bits(self) -> None:
        loaded = {
            name: self._checksums[source]
            for name, place in self._places.items()
            for source in reversed(self._same[place])
            if source in self._checksums
        }
        served = {name: _served(*self._places[name]) for name in loaded}
        for name, checksum in loaded.items():
            if name in self._loaded_as_sent and checksum not in self._sent:
                raise RuntimeError(f"{name} was loaded from other weights than those sent")
            if served[name] in (None, checksum):
                continue
            # vLLM quantizes or converts this one. Its bits must change when the snapshot's do.
            stale = served[name] == self._served[name] and checksum != self._loaded.get(name)
            if stale or name in self._served_as_loaded:
                raise RuntimeError(f"{name} does not hold the bits that were sent")
        self._loaded_as_sent = {name for name in loaded if loaded[name] in self._sent - {0}}
        self._served_as_loaded = {name for name in loaded if served[name] == loaded[name]}
        self._served, self._loaded = self._served | served, loaded


@contextmanager
def _mapped(path: str, tensors: list[dict[str, Any]]) -> Iterator[dict[str, torch.Tensor]]:
    """A layer's tensors, without a copy. The sender then uses the file for another layer."""
    if "crc32" in tensors[0]:  # on a disk, and deleted while vLLM may still hold a tensor
        data: Any = bytearray(Path(path).read_bytes())
    else:
        with Path(path).open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    layer, parts = {}, []
    for entry in tensors:
        part = memoryview(data)[entry["start"] : entry["end"]]
        if "crc32" in entry and zlib.crc32(part) != entry["crc32"]:
            raise RuntimeError(f"{entry['name']} was damaged on its way through {path}")
        dtype = getattr(torch, entry["dtype"])
        flat = torch.frombuffer(part, dtype=dtype) if part else torch.empty(0, dtype=dtype)
        layer[entry["name"]] = flat.view(entry["shape"])
        parts.append(weakref.ref(part))
    del part, flat
    yield layer
    layer.clear()
    for held in filter(None, (alive() for alive in parts)):
        held[:] = bytes(held)  # vLLM loads it later. A write gives this process its own pages.


def _lacking(module: Any) -> int:
    """How many of its numbers have not come, if some have."""
    arrived = get_layerwise_info(module).load_numel
    if not arrived or isinstance(module, VocabParallelEmbedding):  # one tensor, and padding
        return 0
    sizes = (getattr(p, "weight_loader_numel", p.numel()) for p in module.parameters(recurse=False))
    return int(max(0, sum(sizes) - arrived))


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
        return _checksum(module.quant_method.apply(module, one_hot, None).reshape(-1))
    return _checksum(tensor) if tensor.numel() else None


def _columns(matrix: torch.Tensor) -> torch.Tensor:
    return torch.cat([matrix[:, :_COLUMNS], matrix[:, -_COLUMNS:]], dim=1)


def _checksum(tensor: torch.Tensor) -> int:
    """Of the values' bits. Their order, zero padding and a wider dtype leave it as it is."""
    total = 0
    for chunk in (_columns(tensor) if tensor.ndim == 2 else tensor).reshape(-1).split(_CHUNK):
        bits = (chunk.float() + 0.0).view(torch.int32).long()  # adding turns -0 into 0
        total += int((bits * bits).sum())
    return total % (1 << 64)


WeightTransferEngineFactory.register_engine("aptbench", LayerEngine)
