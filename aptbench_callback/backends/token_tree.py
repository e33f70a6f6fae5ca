"""Runs many sequences as one, so that a prefix that they share is computed once."""

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

# These bound the memory of one forward pass: its mask and activations, and its logits.
_TOKENS_A_PASS = 512
_LOGITS_A_PASS = 1 << 24


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None"
    position: int
    children: dict[int, "Node"] = field(default_factory=dict)
    slot: int | None = None  # its place in the cache, once computed
    scored: bool = False  # whether its logits are needed
    best: int | None = None  # the greedy next token
    logprob: float = math.nan  # given its parent


class TokenTree:
    """A prefix tree over one key-value cache. A mask lets each token see only its ancestors."""

    def __init__(self, model: Any, *, flash: bool) -> None:
        self._model, self._flash = model, flash
        self._cache = DynamicCache()
        takes = inspect.signature(model.forward).parameters  # transformers is renaming it
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._slots: list[Node] = []
        self._fresh: list[Node] = []  # parents come before their children
        self._queued: set[Node] = set()
        self._chain = 0  # this many first slots are one sequence
        self._most_scored = max(1, _LOGITS_A_PASS // model.config.get_text_config().vocab_size)
        self.root = Node(token=-1, parent=None, position=-1)

    def extend(self, node: Node, tokens: Iterable[int]) -> list[Node]:
        """The nodes that spell `tokens` after `node`."""
        path = []
        for token in tokens:
            if token not in node.children:
                node.children[token] = Node(token, node, node.position + 1)
            node = node.children[token]
            path.append(node)
        return path

    def want(self, node: Node) -> Node:
        """Has the next `compute` find the best token after a node, and its children's logprobs.

        Returns the node to read them from: a twin, if this one was computed without logits.
        """
        if node.best is not None:
            return node
        if node.slot is not None:
            node = Node(node.token, node.parent, node.position)
        node.scored = True
        missing, ancestor = [], node
        while ancestor.parent and ancestor.slot is None and ancestor not in self._queued:
            missing.append(ancestor)
            ancestor = ancestor.parent
        self._queued.update(missing)
        self._fresh.extend(reversed(missing))
        return node

    @property
    def has_work(self) -> bool:
        return bool(self._fresh)

    def compute(self) -> None:
        batch: list[Node] = []
        scored = 0
        for node in self._fresh:
            batch.append(node)
            scored += node.scored
            if len(batch) == _TOKENS_A_PASS or scored == self._most_scored:
                self._forward(batch)
                batch, scored = [], 0
        if batch:
            self._forward(batch)
        self._fresh, self._queued = [], set()

    def keep_only(self, prefix: Sequence[int]) -> None:
        """Forgets all but the computed part of `prefix`."""
        node, kept = self.root, []
        for token in prefix:
            child = node.children.get(token)
            if child is None or child.slot is None:
                break
            node.children = {token: child}
            kept.append(node := child)
        node.children = {}
        slots = torch.tensor([node.slot for node in kept], dtype=torch.long)
        for layer in self._cache.layers:
            layer.keys = layer.keys.index_select(-2, slots.to(layer.keys.device))
            layer.values = layer.values.index_select(-2, slots.to(layer.keys.device))
        for slot, node in enumerate(kept):
            node.slot = slot
        self._slots, self._chain = kept, len(kept)

    def _forward(self, batch: list[Node]) -> None:
        for node in batch:
            node.slot = len(self._slots)
            self._chain += self._chain == node.slot == node.position
            self._slots.append(node)
        # FlashAttention takes no mask, so it serves while the cache holds a single sequence.
        use_flash = self._flash and self._chain == len(self._slots)
        if self._flash:
            self._model.set_attn_implementation("flash_attention_2" if use_flash else "sdpa")
        device = self._model.device
        scored = [index for index, node in enumerate(batch) if node.scored]
        logits = self._model(
            input_ids=torch.tensor([[node.token for node in batch]], device=device),
            position_ids=torch.tensor([[node.position for node in batch]], device=device),
            attention_mask=None if use_flash else self._mask(batch),
            use_cache=True,
            logits_to_keep=torch.tensor(scored, dtype=torch.long),
            **{self._cache_argument: self._cache},
        ).logits[0]
        if scored:
            _store([batch[index] for index in scored], logits)

    def _mask(self, batch: list[Node]) -> torch.Tensor:
        visible = np.zeros((len(batch), len(self._slots)), dtype=bool)
        start = len(self._slots) - len(batch)
        for row, node in zip(visible, batch, strict=True):
            row[node.slot] = True
            ancestor = node.parent
            while ancestor and ancestor.slot is not None:
                if ancestor.slot >= start:
                    row |= visible[ancestor.slot - start]
                    break
                if ancestor.slot < self._chain:
                    row[: ancestor.slot + 1] = True
                    break
                row[ancestor.slot] = True
                ancestor = ancestor.parent
        hidden = torch.from_numpy(~visible).to(self._model.device)
        mask = torch.zeros_like(hidden, dtype=self._model.dtype)
        return mask.masked_fill_(hidden, torch.finfo(mask.dtype).min)[None, None]


def _store(nodes: list[Node], logits: torch.Tensor) -> None:
    for node, best in zip(nodes, logits.argmax(-1).tolist(), strict=True):
        node.best = best
    children = [(row, child) for row, node in enumerate(nodes) for child in node.children.values()]
    if children:
        rows, tokens = [row for row, _ in children], [child.token for _, child in children]
        logprobs = logits.float().log_softmax(-1)[rows, tokens].tolist()
        for (_, child), logprob in zip(children, logprobs, strict=True):
            child.logprob = logprob
