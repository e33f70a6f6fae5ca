"""Forward passes over slots of the prefix tree. Results stay on the device, so no pass waits."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, DynamicCache

from aptbench_callback.backends.hf.memory_budget import FLOAT32_ROWS, TILE, Limits
from aptbench_callback.backends.hf.prefix_tree import Batch, PrefixTree, Slots

_OVER_TREE = "aptbench_tree"
_BUSY_TILES = 32  # of queries; with a model's heads, enough to occupy every core of a GPU
Pools = list[tuple[torch.Tensor, torch.Tensor]]  # a layer's keys and values: slot, head, feature


class TreeModel:
    def __init__(self, model: Any, limits: Limits) -> None:
        self.model, self.tree = model, PrefixTree(limits.cache)
        self.pools: Pools = []
        self._limits, self._device = limits, model.device
        self._on_one_device = len({parameter.device for parameter in model.parameters()}) == 1

    @contextmanager
    def attending(self) -> Iterator[None]:
        usual = self.model.config._attn_implementation
        if self._limits.attention != "own":
            self.model.set_attn_implementation(_OVER_TREE)
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.set_attn_implementation(usual)

    def compute(
        self, paths: Sequence[Slots], scored: Slots, targets: Slots, fed: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """After each `scored` slot: its target's log-probability, and the likeliest token.

        `fed` gives the tokens of those slots, where only the device knows them yet.
        """
        tree, limits, device = self.tree, self._limits, self._device
        batch, places = tree.batch(paths, scored), np.empty(len(tree.tokens), np.int64)
        places[batch.queries] = np.arange(len(batch.queries))
        places = places[scored]
        tokens = _upload(tree.tokens[batch.queries], device).long()
        if fed is not None:
            tokens.index_copy_(0, _upload(places, device), fed)
        logprobs = torch.empty(len(scored), device=device)
        best = torch.empty(len(scored), dtype=torch.int64, device=device)
        start, masked = 0, limits.masked if limits.attention == "own" else math.inf
        for part in batch.parts(limits.tokens, masked):
            stop = start + len(part.queries)
            own = np.flatnonzero((start <= places) & (places < stop))
            kept, rows = np.unique(places[own] - start, return_inverse=True)
            logits = self._forward(part, tokens[start:stop], kept)
            totals = torch.cat([some.float().logsumexp(-1) for some in logits.split(FLOAT32_ROWS)])
            row, target = _upload(rows, logits.device), _upload(targets[own], logits.device)
            found = logits[row, target].float() - totals[row], logits.argmax(-1)[row]
            for result, values in zip((logprobs, best), found, strict=True):
                result.index_copy_(0, _upload(own, device), values.to(device))
            del logits  # before the next pass makes its own
            start = stop
        return logprobs, best

    def _forward(self, batch: Batch, tokens: torch.Tensor, kept: Slots) -> torch.Tensor:
        model, device = self.model, self._device
        view = Pass(batch, self.pools, self._limits, device)
        options: dict[str, Any] = {"tree": view, "use_cache": False}
        if self._limits.attention == "own":
            renamed = "cache" in inspect.signature(model.forward).parameters
            options = {"cache" if renamed else "past_key_values": view, "use_cache": True}
            options["attention_mask"] = _mask(batch, 1, model.dtype, device)[None, None]
        return model(
            input_ids=tokens[None],
            position_ids=_upload(self.tree.positions[batch.queries], device)[None],
            # A model on several GPUs would move a tensor to the wrong one.
            logits_to_keep=_upload(kept, device) if self._on_one_device else kept,
            **options,
        ).logits[0]


class Pass(DynamicCache):
    """One forward pass's view of the cache. Layers call `attend` in turn, or else `update`."""

    def __init__(self, batch: Batch, pools: Pools, limits: Limits, device: torch.device) -> None:
        super().__init__()
        self._batch, self._pools, self._limits = batch, pools, limits
        self._written, self._seen = _upload(batch.queries, device), _upload(batch.keys, device)
        self._layer = 0
        self._masks: dict[Any, Any] = {}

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
            edge.index_copy_(0, self._seen.to(device), _upload(own * rows_a_query, device))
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
            self._masks[kind] = [(_upload(b.keys, rows.device), _mask(b, *kind)) for b in blocks]
        blocks, outputs = self._masks[kind], []
        parts = rows.flatten(1, 2)[None].split([len(hidden) for _, hidden in blocks], dim=2)
        for part, (slots, hidden) in zip(parts, blocks, strict=True):
            seen = _gather(slots, keys, values)
            outputs.append(F.scaled_dot_product_attention(part, *seen, hidden, scale=scale))
        return torch.cat(outputs, dim=2)[0].unflatten(1, rows.shape[1:3])


def _upload(array: Any, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host need not wait for the passes that are queued."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _gather(slots: torch.Tensor, *pools: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(pool.index_select(0, slots).transpose(0, 1)[None] for pool in pools)


def _mask(batch: Batch, group: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    queries = torch.arange(len(batch.queries) * group, device=device)[:, None] // group
    hidden = (queries < _upload(batch.first, device)) | (queries >= _upload(batch.end, device))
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


AttentionInterface.register(_OVER_TREE, _attend)
