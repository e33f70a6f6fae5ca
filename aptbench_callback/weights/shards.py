"""Finds this rank's share of each tensor of a live model, without any communication."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from aptbench_callback.weights.slices import Block, block_shape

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
    # What `local` holds where that is no run, as under tensor parallelism.
    block: Block | None = None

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


def module_prefixes(model: Any) -> dict[Any, str]:
    """What the names of each module's tensors start with, without any wrapper's part."""
    return {
        module: "".join(
            f"{part}." for part in name.split(".") if part and part not in _WRAPPER_NAMES
        )
        for name, module in unwrap(model).named_modules()
    }


def find_shards(model: Any, rank: int, world: int) -> list[Shard]:
    """The same names in the same order on every rank. A tied tensor comes once."""
    prefixes = module_prefixes(model)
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
        return replace(_dtensor_shard(name, tensor, world), parameter=tensor)
    local, offset = _share(tensor.detach().reshape(-1), rank, writers or world)
    return Shard(name, tuple(tensor.shape), tensor.dtype, tensor.detach, local, offset, tensor)


def _share(rows: Any, index: int, copies: int) -> tuple[Any, int]:
    """The part that one of several ranks gets, as torch.chunk cuts, and where it starts."""
    size = math.ceil(len(rows) / copies)
    return rows[index * size : (index + 1) * size], index * size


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


class _Cut(NamedTuple):
    """Of each of `groups` parts of a dimension, a rank keeps one of `pieces`."""

    piece: int
    pieces: int
    groups: int


def _dtensor_shard(name: str, tensor: Any, world: int) -> Shard:
    tensor = tensor.detach()
    mesh, shape, local = tensor.device_mesh, tuple(tensor.shape), tensor.to_local()
    whole = Shard(name, shape, tensor.dtype, lambda: tensor.to(mesh.device_type).full_tensor())
    cuts: list[list[_Cut]] = [[] for _ in shape]
    copy, copies = 0, 1
    if mesh.size() < world:
        copy, copies = _mesh_copy(tuple(mesh.mesh.flatten().tolist()), world)
    for placed, place, size in zip(
        tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if placed.is_replicate():
            copy, copies = copy * size + place, copies * size
        elif type(placed).__name__ in ("Shard", "_StridedShard"):
            cuts[placed.dim].append(_Cut(place, size, getattr(placed, "split_factor", 1)))
        else:  # such as a sum that is still to be taken
            return whole
    block = [_held(size, tuple(own)) for size, own in zip(shape, cuts, strict=True)]
    if block_shape(block) != local.shape and (local.numel() or all(block)):
        return whole
    if not local.numel():
        return replace(whole, local=local.reshape(-1))
    if not any(cuts[1:]) and not any(_is_interleaved(own) for own in cuts):
        local, offset = _share(local.reshape(-1), copy, copies)
        first_row = block[0][0][0] if shape else 0
        return replace(whole, local=local, offset=first_row * math.prod(shape[1:]) + offset)
    block[0] = _held(shape[0], tuple(cuts[0]), copy, copies)
    return replace(whole, local=_share(local, copy, copies)[0].reshape(-1), block=block)


def _is_interleaved(cuts: Sequence[_Cut]) -> bool:
    return any(cut.groups > 1 for cut in _in_order(cuts))


def _in_order(cuts: Sequence[_Cut]) -> list[_Cut]:
    """FSDP 2 cuts what tensor parallelism has left, and records that as a stride before it."""
    if not cuts:
        return []
    first, later = cuts[0], _in_order(cuts[1:])
    if 1 < first.groups == math.prod(cut.pieces for cut in later):
        return [*later, first._replace(groups=1)]
    return [first, *later]


@cache
def _held(
    size: int, cuts: tuple[_Cut, ...], copy: int = 0, copies: int = 1
) -> Sequence[tuple[int, int]]:
    """The ranges of one dimension that a rank holds, or that one of its replicas writes."""
    held = np.arange(size)
    for cut in (*_in_order(cuts), _Cut(copy, copies, 1)):
        groups = (_share(held, group, cut.groups)[0] for group in range(cut.groups))
        held = np.concatenate([_share(group, cut.piece, cut.pieces)[0] for group in groups])
    runs = np.split(held, np.flatnonzero(np.diff(held) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


@cache
def _mesh_copy(ranks: tuple[int, ...], world: int) -> tuple[int, int]:
    """Which of how many such meshes this is, where shifted copies of it make up the world."""
    first, firsts, left = min(ranks), [], set(range(world))
    while left:
        firsts.append(start := min(left))
        if not (shifted := {start + rank - first for rank in ranks}) <= left:
            return 0, 1
        left -= shifted
    return (firsts.index(first), len(firsts)) if first in firsts else (0, 1)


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


class Average(NamedTuple):
    """The weights to score are `parameter.lerp(end, weight)`."""

    end: torch.Tensor
    weight: float


def averages(optimizer: Any, shards: Sequence[Shard]) -> dict[str, Average]:
    """By name, for each parameter that now holds other values than Trainer would evaluate.

    A schedule-free optimizer's `eval()` puts those in, but its `train()` does not restore the old
    ones bit for bit. So we call neither, and compute the average from its state.
    """
    optimizer, found = _innermost(optimizer), {}
    if not _can_compute(optimizer, shards):
        return {}
    names = {id(shard.parameter): shard.name for shard in shards}
    for group in optimizer.param_groups:
        if not getattr(optimizer, "train_mode", group.get("train_mode")):
            continue
        for parameter in group["params"]:
            state, name = optimizer.state.get(parameter, {}), names[id(parameter)]
            if "x" in state:  # the reference implementations keep the average itself
                found[name] = Average(state["x"], 1.0)
            elif "z" in state:
                momentum = getattr(optimizer, "momentum", None)  # the wrapper's
                momentum = momentum or (group.get("betas") or [group["momentum"]])[0]
                found[name] = Average(state["z"], 1 - 1 / momentum)
    return found


def warning_for(optimizer: Any, shards: Sequence[Shard]) -> str | None:
    optimizer = _innermost(optimizer)
    if not callable(getattr(optimizer, "eval", None)) or _can_compute(optimizer, shards):
        return None
    return (
        f"The optimizer, {type(optimizer).__name__}, has an eval() that may put other weights in "
        "the model, such as an average. They cannot be read here without changing training, so "
        "the scores are those of the training weights. To score the others, save a checkpoint "
        "after optimizer.eval(), and run `aptbench eval` on it."
    )


def _innermost(optimizer: Any) -> Any:
    """Accelerate's wrapper has an eval() of its own, which only passes the call on."""
    while type(optimizer).__module__.startswith(("accelerate.", "deepspeed.")) and (
        inner := getattr(optimizer, "optimizer", None)
    ):
        optimizer = inner
    return optimizer


def _can_compute(optimizer: Any, shards: Sequence[Shard]) -> bool:
    """Not under DeepSpeed or FSDP 1, where the optimizer sees flattened partitions."""
    if not any(kind.__module__.startswith("schedulefree.") for kind in type(optimizer).__mro__):
        return False
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return bool(own) and own <= {id(shard.parameter) for shard in shards}
