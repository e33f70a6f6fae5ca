"""Finds this rank's share of each tensor of a live model, without any communication."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardedAlong

_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# Matrices that an engine may hold in float32 beside bfloat16 weights: routers, and Mamba's decay.
_PRECISE = (".gate.weight", "router", "A_log")


@dataclass(frozen=True)
class Shard:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Returns the whole tensor. All ranks must call it together.
    gather: Callable[[], torch.Tensor]
    # This rank's run of the flattened tensor. None where the layout is not recognised.
    local: torch.Tensor | None = None
    offset: int = 0
    # The parameter itself, where the optimizer's state has the same layout.
    parameter: torch.Tensor | None = None
    is_buffer: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def unwrap(model: Any) -> Any:
    """The transformers model inside DDP, DeepSpeed, FSDP and torch.compile."""
    while True:
        children = getattr(model, "_modules", {})
        inner = [children[name] for name in (*_WRAPPER_NAMES, "module") if name in children]
        if not inner:
            return model
        model = inner[0]


def find_shards(model: Any, rank: int, world: int) -> list[Shard]:
    """The same names in the same order on every rank. A tied tensor comes once."""
    prefixes = {
        module: "".join(
            f"{part}." for part in name.split(".") if part and part not in _WRAPPER_NAMES
        )
        for name, module in unwrap(model).named_modules()
    }
    shards: list[Shard] = []
    seen: set[int] = set()
    flattened: set[tuple[Any, str]] = set()
    # FSDP 1 keeps the parameters under each of its wrappers in one flat one.
    for wrapper in model.modules():
        if isinstance(wrapper, FullyShardedDataParallel) and wrapper._has_params:
            flat = wrapper._flat_param
            shards += _fsdp1_shards(flat, prefixes, *_fsdp1_copy(wrapper, rank, world))
            seen.add(id(flat))
            members = (*flat._param_infos, *flat._shared_param_infos)
            flattened |= {(member.module, member.param_name) for member in members}
    at_rest = _fsdp2_at_rest(model)
    for module, prefix in prefixes.items():
        for name, current in module._parameters.items():
            parameter = at_rest.get((module, name), current)
            if parameter is None or id(parameter) in seen or (module, name) in flattened:
                continue
            seen.add(id(parameter))
            shards.append(shard_of(prefix + name, parameter, rank, world))
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                # Buffers may differ between ranks, and a checkpoint holds those of rank 0.
                shard = shard_of(prefix + name, buffer, rank, world, writers=1)
                shards.append(replace(shard, is_buffer=True))
    return shards


def keeps_precision(model: Any, name: str, shape: Sequence[int]) -> bool:
    """Whether an engine may want this tensor in float32. All such tensors are small."""
    named = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return len(shape) < 2 or any(part in name for part in (*_PRECISE, *named))


def stored_dtype(model: Any, shard: Shard, dtype: str | None) -> torch.dtype:
    """The shard's type in a snapshot that is to be scored in `dtype`."""
    wide = shard.dtype in (torch.float32, torch.float64) and not shard.is_buffer
    if dtype and wide and not keeps_precision(unwrap(model), shard.name, shard.shape):
        return getattr(torch, dtype)
    return shard.dtype


def snapshot_bytes(model: Any, shards: Sequence[Shard], dtype: str | None) -> int:
    return sum(shard.numel * stored_dtype(model, shard, dtype).itemsize for shard in shards)


def shard_of(name: str, tensor: Any, rank: int, world: int, writers: int = 0) -> Shard:
    if hasattr(tensor, "ds_id"):
        return _zero3_shard(name, tensor, world)
    if isinstance(tensor, DTensor):
        return replace(_dtensor_shard(name, tensor), parameter=tensor)
    local, offset = _share(tensor.detach().reshape(-1), rank, writers or world)
    return Shard(name, tuple(tensor.shape), tensor.dtype, tensor.detach, local, offset, tensor)


def _share(flat: torch.Tensor, index: int, copies: int) -> tuple[torch.Tensor, int]:
    """The part that one of several ranks with the same numbers writes."""
    size = math.ceil(len(flat) / copies)
    return flat[index * size : (index + 1) * size], index * size


def _zero3_shard(name: str, parameter: Any, world: int) -> Shard:
    def gather() -> torch.Tensor:
        from deepspeed import zero

        with zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    shape, part = tuple(parameter.ds_shape), parameter.ds_tensor
    group = getattr(parameter, "ds_process_group", None)
    size = math.ceil(parameter.ds_numel / world)
    # Not so with NVMe offload, quantised partitions, or sharding within smaller groups.
    if (
        part.shape != (size,)
        or part.dtype != parameter.dtype
        or dist.get_world_size(group) != world
    ):
        return Shard(name, shape, parameter.dtype, gather)
    offset = dist.get_rank(group) * size
    local = part.detach()[: max(0, parameter.ds_numel - offset)]  # without the padding
    return Shard(name, shape, parameter.dtype, gather, local, offset)


def _dtensor_shard(name: str, tensor: Any) -> Shard:
    tensor = tensor.detach()
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)

    def gather() -> torch.Tensor:
        return tensor.to(mesh.device_type).full_tensor()

    cuts = [axis for axis, placed in enumerate(tensor.placements) if placed != Replicate()]
    if len(cuts) != 1 or repr(tensor.placements[cuts[0]]) != repr(ShardedAlong(0)):
        return Shard(name, shape, tensor.dtype, gather)
    place, copy, copies = mesh.get_coordinate(), 0, 1
    for axis in range(mesh.ndim):
        if axis != cuts[0]:
            copy, copies = copy * mesh.size(axis) + place[axis], copies * mesh.size(axis)
    first_row = place[cuts[0]] * math.ceil(shape[0] / mesh.size(cuts[0]))
    local, offset = _share(tensor.to_local().reshape(-1), copy, copies)
    return Shard(
        name, shape, tensor.dtype, gather, local, first_row * math.prod(shape[1:]) + offset
    )


def _fsdp2_at_rest(model: Any) -> dict[tuple[Any, str], torch.Tensor]:
    """The sharded parameters that FSDP 2 has set aside, by module and name.

    A forward pass with no backward pass leaves stand-ins in their place: gathered, or sharded over
    a smaller group under the full group's description, and in the precision of the pass.
    """
    found: dict[tuple[Any, str], torch.Tensor] = {}
    for state in (m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule)):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for own in (own for group in groups if group for own in group.fsdp_params):
            if own.sharded_state.name != "SHARDED":
                info = own._module_info
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                places = [(info.module, info.param_name), *shared]
                found |= dict.fromkeys(places, own.sharded_param)
    return found


def _fsdp1_copy(wrapper: Any, rank: int, world: int) -> tuple[int, int]:
    """Which of how many ranks with the same shard this is."""
    if replicas := getattr(wrapper, "_inter_node_pg", None):
        return dist.get_rank(replicas), dist.get_world_size(replicas)
    return (rank, world) if wrapper.sharding_strategy.name == "NO_SHARD" else (0, 1)


def _fsdp1_shards(flat: Any, prefixes: dict[Any, str], copy: int, copies: int) -> Iterator[Shard]:
    data = getattr(flat, "_local_shard", flat).detach()  # which the first forward pass sets
    for member, shape, held in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
    ):
        local, offset = data[:0], 0
        if held.in_shard:
            local = data[held.offset_in_shard :][: held.numel_in_shard]
            offset = held.intra_param_start_idx
        local, within = _share(local, copy, copies)
        offset += within
        name = prefixes[member.module] + member.param_name
        yield Shard(
            name, tuple(shape), data.dtype, partial(_merge, shape, local, offset), local, offset
        )


def _merge(shape: torch.Size, local: torch.Tensor, offset: int) -> torch.Tensor:
    whole = torch.zeros(shape.numel(), dtype=local.dtype, device=collective_device())
    whole[offset : offset + len(local)] = local
    dist.all_reduce(whole.view(torch.uint8), dist.ReduceOp.MAX)  # exact, even where ranks overlap
    return whole.view(shape)


def collective_device() -> torch.device:
    if "gloo" in dist.get_backend() or not (accelerator := torch.accelerator.current_accelerator()):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
