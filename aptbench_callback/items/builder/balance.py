"""Chooses each item's options so that, over a task, nothing about them points to the gold."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from aptbench_callback.items.audit.shortcuts import gold_places
from aptbench_callback.items.builder.options import Option

# A shortcut may lead chance by this share of a task's items, or by this many in a small task.
_LEAD_SHARE, _LEAD_ITEMS = 0.03, 1.5

_Place = tuple[str, int, int]  # a trait, a place, and the number of options, or 0 for any


class Balance:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._leads: dict[_Place, float] = defaultdict(float)  # golds there, beyond chance
        self._items = 0
        self._decks: dict[int, list[int]] = defaultdict(list)

    def choose(self, gold: Option, sets: Sequence[Sequence[Option]]) -> list[Option] | None:
        """The set that evens the task out most, with the gold dealt in. None if each one would
        let a shortcut lead by too much."""
        bound = max(_LEAD_ITEMS, _LEAD_SHARE * (self._items + 1))
        allowed = [
            (gains, wrong)
            for wrong in sets
            for gains in [_gains(gold, wrong)]
            if all(self._leads[at] + gain <= bound for at, gain in gains.items() if not at[2])
        ]
        if not allowed:
            return None
        gains, wrong = min(allowed, key=lambda pair: self._cost(pair[0]))
        for place, gain in gains.items():
            self._leads[place] += gain
        self._items += 1
        options = self._rng.sample(wrong, len(wrong))
        options.insert(self._deal(len(wrong) + 1), gold)
        return options

    def _cost(self, gains: dict[_Place, float]) -> float:
        # Only the pull of the leads counts. Their growth would favour options that tie.
        return sum(self._leads[place] * gain for place, gain in gains.items())

    def _deal(self, size: int) -> int:
        """Each letter once, before any letter again."""
        if not self._decks[size]:
            self._decks[size] = self._rng.sample(range(size), size)
        return self._decks[size].pop()


def _gains(gold: Option, wrong: Sequence[Option]) -> dict[_Place, float]:
    size = len(wrong) + 1
    gains: dict[_Place, float] = {}
    for trait, chances in gold_places([option.text for option in (gold, *wrong)], 0).items():
        # Every place counts: a gold kept from being the longest must not be the second longest.
        gains |= {(trait, place, size): chances[place] - 1 / size for place in range(size)}
        gains |= {(trait, end, 0): chances[end] - 1 / size for end in (0, -1)}
    return gains
