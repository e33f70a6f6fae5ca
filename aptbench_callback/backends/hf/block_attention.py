"""Attention over branches of a prefix tree. A mask lets each token see only its ancestors."""

from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from aptbench_callback.backends.hf.prefix_tree import Node, Slots

IN_BLOCKS = "aptbench_blocks"


class Block:
    """Stretches that attend together, each to the keys of all of them."""

    def __init__(self, cache: int) -> None:
        self.stretches: list[tuple[list[Node], Slots]] = []
        self._columns = np.full(cache, -1)  # each slot's place among the visible ones
        self.visible: Slots = np.empty(0, np.int64)
        self._tokens = self._useful = 0

    def add(self, nodes: list[Node], path: Slots, most_masked: int) -> bool:
        """False if too many pairs would be computed only to be masked."""
        unseen = path[self._columns[path] < 0]
        tokens, width = self._tokens + len(nodes), len(self.visible) + len(unseen)
        useful = self._useful + len(nodes) * len(path)
        if self.stretches and tokens * width - useful > most_masked:
            return False
        self._columns[unseen] = np.arange(len(self.visible), width)
        self.visible = np.concatenate([self.visible, unseen])
        self.stretches.append((nodes, path))
        self._tokens, self._useful = tokens, useful
        return True

    def mask(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        mask = torch.zeros(self._tokens, len(self.visible), dtype=dtype, device=device)
        parts = mask.split([len(nodes) for nodes, _ in self.stretches])
        for part, (nodes, path) in zip(parts, self.stretches, strict=True):
            depths = np.full(len(self.visible), len(path))  # what is off the path lies beyond it
            depths[self._columns[path]] = np.arange(len(path))
            own = torch.arange(len(path) - len(nodes), len(path), device=device)
            hidden = torch.as_tensor(depths, device=device) > own[:, None]
            part.masked_fill_(hidden, torch.finfo(dtype).min)
        return mask[None, None]


def _attend_in_blocks(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    blocks: list[tuple[torch.Tensor, torch.Tensor]],
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Each block is the places of its keys, and its mask."""
    queries = query.split([mask.shape[2] for _, mask in blocks], dim=2)
    outputs = []
    for own, (columns, mask) in zip(queries, blocks, strict=True):
        seen = (s[0].transpose(0, 1).index_select(0, columns) for s in (key, value))
        keys, values = (states.transpose(0, 1)[None] for states in seen)
        outputs.append(sdpa_attention_forward(module, own, keys, values, mask, **options)[0])
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(IN_BLOCKS, _attend_in_blocks)
