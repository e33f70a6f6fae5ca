"""Computes the nodes of a prefix tree, in forward passes over a cache of their ancestors."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from aptbench_callback.backends.hf.block_attention import IN_BLOCKS, Block
from aptbench_callback.backends.hf.memory_budget import Limits
from aptbench_callback.backends.hf.prefix_tree import Node, Slots, Work


class SlotCache(DynamicCache):
    """Keys and values in slots that are allocated once. A pass sees only those that it needs."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._pools: dict[int, list[torch.Tensor]] = {}
        self.written = self.visible = torch.empty(0)

    @property
    def bytes_a_token(self) -> int:
        return sum(pool[0].nbytes for pools in self._pools.values() for pool in pools)

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        fresh = [states[0].transpose(0, 1) for states in (keys, values)]
        if layer_idx not in self._pools:
            self._pools[layer_idx] = [s.new_empty(self._capacity, *s.shape[1:]) for s in fresh]
        written, visible = self.written.to(keys.device), self.visible.to(keys.device)
        return tuple(
            pool.index_copy_(0, written, states).index_select(0, visible).transpose(0, 1)[None]
            for pool, states in zip(self._pools[layer_idx], fresh, strict=True)
        )

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return len(self.visible) - len(self.written)

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return len(self.visible), 0


class Pass:
    """Stretches of the tree that go through the model together, as one sequence."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.blocks = [Block(limits.cache)]
        self.nodes: list[Node] = []
        self._seen = np.zeros(limits.cache, dtype=bool)
        self._scored = self._width = 0

    def add(self, nodes: list[Node], scored: int) -> bool:
        """False if the pass is full, or if a new one would cost less."""
        path, limits = nodes[-1].path(), self._limits
        width = self._width + int((~self._seen[path]).sum())
        if self.nodes and (
            len(self.nodes) + len(nodes) > limits.tokens
            or self._scored + scored > limits.scored
            or width > limits.width
        ):
            return False
        while not self.blocks[-1].add(nodes, path, limits.masked):
            if not limits.in_blocks:
                return False
            self.blocks.append(Block(limits.cache))
        self._seen[path] = True
        self.nodes += nodes
        self._scored, self._width = self._scored + scored, width
        return True


class TreeModel:
    def __init__(self, model: Any, limits: Limits, *, flash: bool) -> None:
        self._model, self._limits, self._flash = model, limits, flash
        self.cache = SlotCache(limits.cache)
        takes = inspect.signature(model.forward).parameters  # transformers is renaming it
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"

    @torch.inference_mode()
    def compute(self, work: Work) -> None:
        batch = Pass(self._limits)
        for nodes, scored in self._pieces(work):
            while not batch.add(nodes, scored):
                self._forward(batch, work)
                batch = Pass(self._limits)
        if batch.nodes:
            self._forward(batch, work)

    def _pieces(self, work: Work) -> Iterator[tuple[list[Node], int]]:
        """Stretches that each fit a pass, and how many of their nodes need logits."""
        # Short pieces fill passes better, and a token's block then holds fewer of those after it.
        longest = self._limits.tokens // (3 if self._limits.in_blocks else 1)
        for stretch in work.stretches:
            piece, scored = [], 0
            for node in stretch:
                piece.append(node)
                scored += node in work.scored
                full = len(piece) >= longest or scored == self._limits.scored
                if full or node is stretch[-1]:
                    yield piece, scored
                    piece, scored = [], 0

    def _forward(self, batch: Pass, work: Work) -> None:
        model, device, nodes = self._model, self._model.device, batch.nodes
        stretches = [stretch for block in batch.blocks for stretch in block.stretches]
        written = np.concatenate([path[-len(own) :] for own, path in stretches])
        self.cache.written = torch.as_tensor(written, device=device)
        usual = model.config._attn_implementation
        visible, attention, masks = self._attention(batch.blocks, usual)
        self.cache.visible = torch.as_tensor(visible, device=device)
        scored = [index for index, node in enumerate(nodes) if node in work.scored]
        if attention != usual:
            model.set_attn_implementation(attention)
        try:
            logits = model(
                input_ids=torch.tensor([[node.token for node in nodes]], device=device),
                position_ids=torch.tensor([[node.position for node in nodes]], device=device),
                use_cache=True,
                # Not a tensor, which a model on several GPUs would move to the wrong one.
                logits_to_keep=np.array(scored, dtype=np.int64),
                **{self._cache_argument: self.cache, **masks},
            ).logits[0]
        finally:
            if attention != usual:
                model.set_attn_implementation(usual)
        if scored:
            _store([nodes[index] for index in scored], logits)

    def _attention(self, blocks: list[Block], usual: str) -> tuple[Slots, str, dict[str, Any]]:
        """The slots that a pass sees, the attention that it takes, and that one's arguments."""
        kind = self._model.dtype, self._model.device
        if len(blocks) > 1:
            visible = np.unique(np.concatenate([block.visible for block in blocks]))
            parts = [
                (torch.as_tensor(visible.searchsorted(b.visible)), b.mask(*kind)) for b in blocks
            ]
            return visible, IN_BLOCKS, {"blocks": parts}
        [block] = blocks
        if self._flash and len(block.stretches) == 1:  # it takes no mask, so only one sequence
            return block.visible, "flash_attention_2", {}
        return (
            block.visible,
            "sdpa" if self._flash else usual,
            {"attention_mask": block.mask(*kind)},
        )


def _store(nodes: list[Node], logits: torch.Tensor) -> None:
    for node, best in zip(nodes, logits.argmax(-1).tolist(), strict=True):
        node.best = best
    children = [(row, child) for row, node in enumerate(nodes) for child in node.children.values()]
    if children:
        rows, tokens = [row for row, _ in children], [child.token for _, child in children]
        logprobs = logits.float().log_softmax(-1)[rows, tokens].tolist()
        for (_, child), logprob in zip(children, logprobs, strict=True):
            child.logprob = logprob
