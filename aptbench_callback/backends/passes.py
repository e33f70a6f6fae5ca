"""Computes the nodes of a prefix tree. A mask lets each token see only its ancestors."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from aptbench_callback.backends.budget import Limits
from aptbench_callback.backends.token_tree import Node, Slots, Work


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
        self.stretches: list[tuple[list[Node], Slots]] = []
        self.columns = np.full(limits.cache, -1)  # each slot's place among the visible ones
        self.visible: list[Slots] = []
        self._tokens = self._scored = self._width = self._useful = 0

    def add(self, nodes: list[Node], scored: int) -> bool:
        """False if the pass is full, or if a new one would cost less."""
        path, limits = nodes[-1].path(), self._limits
        unseen = path[self.columns[path] < 0]
        tokens, width = self._tokens + len(nodes), self._width + len(unseen)
        useful = self._useful + len(nodes) * len(path)
        if self.stretches and (
            tokens > limits.tokens
            or self._scored + scored > limits.scored
            or width > limits.width
            or tokens * width - useful > limits.masked
        ):
            return False
        self.columns[unseen] = np.arange(self._width, width)
        self.visible.append(unseen)
        self.stretches.append((nodes, path))
        self._tokens, self._width, self._useful = tokens, width, useful
        self._scored += scored
        return True

    def mask(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        mask = torch.zeros(self._tokens, self._width, dtype=dtype, device=device)
        blocks = mask.split([len(nodes) for nodes, _ in self.stretches])
        for block, (nodes, path) in zip(blocks, self.stretches, strict=True):
            depths = np.full(self._width, len(path))  # what is off the path lies beyond its end
            depths[self.columns[path]] = np.arange(len(path))
            own = torch.arange(len(path) - len(nodes), len(path), device=device)
            hidden = torch.as_tensor(depths, device=device) > own[:, None]
            block.masked_fill_(hidden, torch.finfo(dtype).min)
        return mask[None, None]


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
        if batch.stretches:
            self._forward(batch, work)

    def _pieces(self, work: Work) -> Iterator[tuple[list[Node], int]]:
        """Stretches that each fit a pass, and how many of their nodes need logits."""
        for stretch in work.stretches:
            piece, scored = [], 0
            for node in stretch:
                piece.append(node)
                scored += node in work.scored
                full = len(piece) == self._limits.tokens or scored == self._limits.scored
                if full or node is stretch[-1]:
                    yield piece, scored
                    piece, scored = [], 0

    def _forward(self, batch: Pass, work: Work) -> None:
        model, device = self._model, self._model.device
        nodes = [node for stretch, _ in batch.stretches for node in stretch]
        written = [path[-len(stretch) :] for stretch, path in batch.stretches]
        self.cache.written = torch.as_tensor(np.concatenate(written), device=device)
        self.cache.visible = torch.as_tensor(np.concatenate(batch.visible), device=device)
        # FlashAttention takes no mask, so it serves where the pass is a single sequence.
        use_flash = self._flash and len(batch.stretches) == 1
        if self._flash:
            model.set_attn_implementation("flash_attention_2" if use_flash else "sdpa")
        scored = [index for index, node in enumerate(nodes) if node in work.scored]
        logits = model(
            input_ids=torch.tensor([[node.token for node in nodes]], device=device),
            position_ids=torch.tensor([[node.position for node in nodes]], device=device),
            attention_mask=None if use_flash else batch.mask(model.dtype, device),
            use_cache=True,
            logits_to_keep=torch.tensor(scored, dtype=torch.long),
            **{self._cache_argument: self.cache},
        ).logits[0]
        if scored:
            _store([nodes[index] for index in scored], logits)


def _store(nodes: list[Node], logits: torch.Tensor) -> None:
    for node, best in zip(nodes, logits.argmax(-1).tolist(), strict=True):
        node.best = best
    children = [(row, child) for row, node in enumerate(nodes) for child in node.children.values()]
    if children:
        rows, tokens = [row for row, _ in children], [child.token for _, child in children]
        logprobs = logits.float().log_softmax(-1)[rows, tokens].tolist()
        for (_, child), logprob in zip(children, logprobs, strict=True):
            child.logprob = logprob
