"""A prefix tree of tokens, each with a slot in the key-value cache, and which to compute next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None"
    position: int
    # The slots of the nodes that were added along with this one, and the node that they follow.
    branch: Slots
    fork: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    holders: int = 0
    cached: bool = False  # or queued to be
    best: int | None = None  # the greedy next token
    logprob: float | None = None  # given its parent

    def path(self) -> Slots:
        """The slots of its ancestors, and its own."""
        node, parts = self, []
        while node.fork:
            parts.append(node.branch[: node.position - node.fork.position])
            node = node.fork
        return np.concatenate(parts[::-1])


@dataclass
class Work:
    stretches: list[list[Node]] = field(default_factory=list)  # parents come before children
    queued: set[Node] = field(default_factory=set)
    scored: set[Node] = field(default_factory=set)  # those whose logits are needed


class TokenTree:
    """Holds at most `capacity` tokens. Those released the longest ago make room for new ones."""

    def __init__(self, capacity: int) -> None:
        self.root = Node(-1, None, -1, np.empty(0, np.int64), None, cached=True)
        self._free = list(reversed(range(capacity)))
        self._released: dict[Node, None] = {}  # an ordered set
        self._work = Work()

    def find(self, tokens: Sequence[int]) -> Node:
        """The end of the longest prefix of `tokens` that the tree holds."""
        node = self.root
        for token in tokens:
            if token not in node.children:
                break
            node = node.children[token]
        return node

    def extend(self, node: Node, tokens: Sequence[int]) -> list[Node]:
        """The nodes that spell `tokens` after `node`."""
        path: list[Node] = []
        while len(path) < len(tokens) and (child := node.children.get(tokens[len(path)])):
            path.append(node := child)
        new, fork = tokens[len(path) :], node
        branch = np.array([self._free.pop() for _ in new], np.int64)
        for token in new:
            node.children[token] = Node(token, node, node.position + 1, branch, fork)
            path.append(node := node.children[token])
        return path

    def want(self, node: Node) -> None:
        """Queues finding the best token after a node, and its children's log-probabilities."""
        work = self._work
        work.scored.add(node)
        if node in work.queued:
            return
        stretch = [node]  # even if it is cached, since logits are not kept
        while (parent := stretch[-1].parent) and not parent.cached:
            stretch.append(parent)
        for member in stretch:
            member.cached = True
        work.queued.update(stretch)
        if not work.stretches or work.stretches[-1][-1] is not stretch[-1].parent:
            work.stretches.append([])
        work.stretches[-1].extend(reversed(stretch))

    def take_work(self) -> Work:
        work, self._work = self._work, Work()
        return work

    def hold(self, node: Node) -> Node:
        """Keeps a node and its ancestors until it is released."""
        node.holders += 1
        return node

    def release(self, node: Node) -> None:
        node.holders -= 1
        self._released.pop(node, None)
        self._released[node] = None

    def make_room(self, tokens: int) -> bool:
        while len(self._free) < tokens and self._released:
            node = next(iter(self._released))
            del self._released[node]
            while node.parent and node.fork and not (node.children or node.holders):
                self._released.pop(node, None)
                self._free.append(int(node.branch[node.position - node.fork.position - 1]))
                del node.parent.children[node.token]
                node = node.parent
        return len(self._free) >= tokens
