"""Attention over the prefix tree's cache, in place of a model's own."""

import inspect
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, DynamicCache

from aptbench_callback.backends.hf.memory_budget import TILE, Limits
from aptbench_callback.backends.hf.prefix_tree import Batch

OVER_TREE = "aptbench_tree"
_BUSY_TILES = 32  # of queries; with a model's heads, enough to occupy every core of a GPU
Pools = list[tuple[torch.Tensor, torch.Tensor]]  # a layer's keys and values: slot, head, feature


class Pass(DynamicCache):
    """One forward pass's view of the cache. Layers call `attend` in turn, or else `update`."""

    def __init__(self, batch: Batch, pools: Pools, limits: Limits, device: torch.device) -> None:
        super().__init__()
        self._batch, self._pools, self._limits = batch, pools, limits
        self._written, self._seen = upload(batch.queries, device), upload(batch.keys, device)
        self._layer = 0
        self._masks: dict[Any, Any] = {}

    def model_options(self, model: Any) -> dict[str, Any]:
        """What makes the model's forward pass use this view."""
        if self._limits.attention != "own":
            return {"tree": self, "use_cache": False}
        renamed = "cache" in inspect.signature(model.forward).parameters
        mask = _mask(self._batch, 1, model.dtype, model.device)[None, None]
        own = {"cache" if renamed else "past_key_values": self, "attention_mask": mask}
        return own | {"use_cache": True}

    def update(self, key: Any, value: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        """For a model whose attention cannot be replaced: a copy of the keys and values in view."""
        return _gather(self._seen.to(key.device), *self._store(key, value))

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return len(self._seen) - len(self._written)

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return len(self._seen), 0

    def _store(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fresh = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if self._layer == len(self._pools):
            # FlexAttention reads whole tiles, where a stray NaN would spread even under a mask.
            new = key.new_zeros if self._limits.attention == "flex" else key.new_empty
            keys, values = (new(self._limits.cache, *states.shape[1:]) for states in fresh)
            self._pools.append((keys, values))
        pools, self._layer = self._pools[self._layer], self._layer + 1
        for pool, states in zip(pools, fresh, strict=True):
            pool.index_copy_(0, self._written.to(pool.device), states)
        return pools

    def attend(self, query: Any, key: Any, value: Any, scale: float | None) -> torch.Tensor:
        """Heads that share keys count as more queries of one head, so keys are read only once."""
        rows = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)  # head, token, group
        attend = self._flex if self._limits.attention == "flex" else self._in_blocks
        return attend(rows, *self._store(key, value), scale).transpose(0, 1).flatten(1, 2)[None]

    def _flex(self, rows: Any, keys: Any, values: Any, scale: float | None) -> torch.Tensor:
        """Reads the cache in place. Queries are padded to one shape, which compiles once."""
        heads, count, group, width = rows.shape
        # A few rows that generate are set apart, or a few cores would read all of their keys.
        apart = min(_BUSY_TILES * TILE // group, self._limits.tokens) // count
        stride = max(1, min(apart, TILE // group))
        padded = rows.new_zeros(heads, self._limits.tokens, group, width)
        padded[:, : count * stride : stride] = rows
        if (kind := (group, rows.device)) not in self._masks:
            self._masks[kind] = self._tile_mask(group * stride, group, rows.device)
        inputs = padded.flatten(1, 2), keys.transpose(0, 1), values.transpose(0, 1)
        output = _compiled()(*(x[None] for x in inputs), block_mask=self._masks[kind], scale=scale)
        return output[0].unflatten(1, (-1, group))[:, : count * stride : stride]

    def _tile_mask(self, rows_a_query: int, group: int, device: torch.device) -> BlockMask:
        batch, rows, slots = self._batch, self._limits.tokens * group, self._limits.cache
        first = torch.full([slots], rows, dtype=torch.int32, device=device)
        end = torch.zeros_like(first)
        for edge, own in ((first, batch.first), (end, batch.end)):
            edge.index_copy_(0, self._seen.to(device), upload(own * rows_a_query, device))
        firsts, ends = first.view(-1, TILE), end.view(-1, TILE)
        starts = torch.arange(0, rows, TILE, device=device)[:, None]
        touched = (firsts.amin(1) < starts + TILE) & (ends.amax(1) > starts)
        whole = (firsts.amax(1) <= starts) & (ends.amin(1) >= starts + TILE)
        lists = []
        for tiles in ((touched & ~whole).int()[None, None], whole.int()[None, None]):
            lists += [tiles.sum(-1).int(), tiles.argsort(descending=True, stable=True).int()]
        return BlockMask.from_kv_blocks(
            *lists, TILE, mask_mod=lambda _, __, q, k: (first[k] <= q) & (q < end[k])
        )

    def _in_blocks(self, rows: Any, keys: Any, values: Any, scale: float | None) -> torch.Tensor:
        """A few queries at a time, with a copy of only the keys that they see."""
        if (kind := (rows.shape[2], rows.dtype, rows.device)) not in self._masks:
            blocks = self._batch.parts(self._limits.tokens, self._limits.masked)
            self._masks[kind] = [(upload(b.keys, rows.device), _mask(b, *kind)) for b in blocks]
        blocks, outputs = self._masks[kind], []
        parts = rows.flatten(1, 2)[None].split([len(hidden) for _, hidden in blocks], dim=2)
        for part, (slots, hidden) in zip(parts, blocks, strict=True):
            seen = _gather(slots, keys, values)
            outputs.append(F.scaled_dot_product_attention(part, *seen, hidden, scale=scale))
        return torch.cat(outputs, dim=2)[0].unflatten(1, rows.shape[1:3])


def upload(array: Any, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host need not wait for the passes that are queued."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _gather(slots: torch.Tensor, *pools: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(pool.index_select(0, slots).transpose(0, 1)[None] for pool in pools)


def _mask(batch: Batch, group: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    queries = torch.arange(len(batch.queries) * group, device=device)[:, None] // group
    hidden = (queries < upload(batch.first, device)) | (queries >= upload(batch.end, device))
    return hidden.to(dtype) * torch.finfo(dtype).min


@cache
def _compiled() -> Any:
    # Each GPU and each model takes a compilation. Past the limit, torch builds a dense mask.
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, tree: Pass, **options: Any
) -> tuple[torch.Tensor, None]:
    changes = [attention_mask, *map(options.get, ("softcap", "s_aux", "position_bias"))]
    if any(change is not None for change in changes):
        raise NotImplementedError("This model changes its attention scores.")
    return tree.attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(OVER_TREE, _attend)
