"""A prefix tree of tokens, in arrays. A path is the cache slots of a sequence's tokens."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aptbench_callback.backends.base import Tokens, shared_prefix

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, np.int64)


class Batch(NamedTuple):
    """Slots to compute, in depth-first order, and their ancestors.

    In that order a slot's descendants lie together. So `keys[k]` is seen by the queries from
    `first[k]` up to `end[k]`, and these two arrays stand for the whole attention mask.
    """

    queries: Slots
    keys: Slots
    first: NDArray[np.int32]
    end: NDArray[np.int32]

    def parts(self, most: int, most_masked: float) -> Iterator["Batch"]:
        """Of up to `most` queries. One that would mask too many pairs in vain is halved."""
        count, wanted = len(self.queries), int((self.end - self.first).sum())
        if count <= most and count * len(self.keys) - wanted <= most_masked:
            yield self
            return
        size = most if count > most else (count + 1) // 2
        for start in range(0, count, size):
            queries = self.queries[start : start + size]
            seen = (self.first < start + len(queries)) & (self.end > start)
            first, end = ((at[seen] - start).clip(0, len(queries)) for at in (self.first, self.end))
            yield from Batch(queries, self.keys[seen], first, end).parts(most, most_masked)


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.tokens = np.zeros(capacity, np.int32)  # by slot
        self.positions = np.zeros(capacity, np.int64)
        self.free = np.arange(capacity)
        self._stale = np.zeros(capacity, bool)  # its keys and values are yet to be computed
        self._sequences: list[bytes] = []  # sorted, so a neighbour shares the longest prefix
        self._paths: list[Slots] = []

    def find(self, tokens: Tokens) -> Slots:
        """The path of the longest prefix that the tree holds."""
        place, longest = bisect_left(self._sequences, tokens.tobytes()), NO_SLOTS
        for near in range(max(0, place - 1), min(place + 1, len(self._paths))):
            shared = shared_prefix(np.frombuffer(self._sequences[near], np.int32), tokens)
            longest = max(longest, self._paths[near][:shared], key=len)
        return longest

    def add(self, tokens: Tokens) -> Slots:
        path = self.find(tokens)
        if (known := len(path)) < len(tokens):
            path = self.extend(path, len(tokens) - known)
            self.remember(tokens, path, known)
        return path

    def extend(self, path: Slots, count: int) -> Slots:
        """Adds slots whose tokens are yet to be known."""
        new, self.free = self.free[:count], self.free[count:]
        self.positions[new] = np.arange(len(path), len(path) + count)
        self._stale[new] = True
        return np.concatenate([path, new])

    def remember(self, tokens: Tokens, path: Slots, known: int) -> None:
        """Gives the slots after the first `known` their tokens, so that `find` reaches them."""
        self.tokens[path[known:]] = np.asarray(tokens)[known:]
        place = bisect_left(self._sequences, sequence := tokens.tobytes())
        grew = place > 0 and self._sequences[place - 1] == tokens[:known].tobytes()
        self._sequences[place - grew : place] = [sequence]
        self._paths[place - grew : place] = [path]

    def keep_only(self, paths: Sequence[Slots]) -> None:
        kept = np.zeros(len(self.tokens), bool)
        kept[np.concatenate(paths)] = True
        self.free, self._sequences, self._paths = np.flatnonzero(~kept), [], []
        for path in paths:
            self.remember(Tokens("i", self.tokens[path].tobytes()), path, len(path))

    def batch(self, paths: Sequence[Slots], scored: Slots) -> Batch:
        """All that these paths lack, and the `scored` slots in any case: logits are not kept."""
        self._stale[scored] = True
        ends = np.empty(len(self.tokens), np.int32)  # by slot
        branches, previous, count = [], NO_SLOTS, 0
        for path in [*sorted(paths, key=np.ndarray.tobytes), NO_SLOTS]:
            shared = shared_prefix(previous, path)
            ends[previous[shared:]] = count
            branches.append(path[shared:])
            previous, count = path, count + int(np.count_nonzero(self._stale[branches[-1]]))
        needed = self._stale[keys := np.concatenate(branches)]
        self._stale[queries := keys[needed]] = False
        return Batch(queries, keys, needed.cumsum(dtype=np.int32) - needed, ends[keys])
