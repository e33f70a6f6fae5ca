"""A question's options: how wrong ones are derived, and which of them are shown."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from random import Random
from typing import Literal, NamedTuple

from aptbench_callback.audit.fairness import squash
from aptbench_callback.audit.shortcuts import gold_places

MOST_WRONG, FEWEST_WRONG = 5, 2
Error = Literal["dropped", "reordered", "repeated", "irrelevant", "wrong_argument", "wrong_tool"]
_FOLDERS_AND_QUOTES = re.compile(r"""(?<![\w./-])[\w./-]*/(?=[\w-]+\.\w)|["']""")
_LABEL = re.compile(r"(?<!\S)(\([A-Z]\)) ")
# A shortcut may lead chance by this share of a task's items, or by this many in a small task.
_LEAD_SHARE, _LEAD_ITEMS = 0.03, 1.5

_Place = tuple[str, int, int]  # a trait, a place, and the number of options, or 0 for any


class Option(NamedTuple):
    steps: tuple[str, ...]
    errors: tuple[Error, ...] = ()  # in the order they were made; the gold has none
    touched: frozenset[str] = frozenset()  # steps that a further error must leave alone

    @property
    def text(self) -> str:
        text = "\n".join(f"{number}. {step}" for number, step in enumerate(self.steps, start=1))
        # A no-break space keeps text such as "(B) " from being read as the next option's label.
        return _LABEL.sub("\\1\u00a0", text if len(self.steps) > 1 else self.steps[0])

    @property
    def gist(self) -> str:
        """The same for options that differ only in quotes, or in the way to a file."""
        return squash(_FOLDERS_AND_QUOTES.sub("", self.text))


Drawn = list[list[Option]] | str  # sets of wrong options for a question, or why there are none


def grow(
    gold: Option, degrade: Callable[[Option], Option | None], rng: Random, tries: int
) -> list[Option]:
    """Wrong options along a random tree in which the gold is any node, and so not its centre."""
    made, gists = {0: gold}, {gold.gist}
    for node, parent in _random_tree(MOST_WRONG + 1, rng):
        for attempt in range(tries):
            # Where a parent allows no more errors, or was never made, another option stands in.
            usable = parent in made and attempt <= tries // 2
            option = degrade(made[parent] if usable else rng.choice(list(made.values())))
            if option and option.gist not in gists:
                made[node] = option
                gists.add(option.gist)
                break
    return list(made.values())[1:]


def _random_tree(size: int, rng: Random) -> list[tuple[int, int]]:
    """Each node with its parent, outward from node 0."""
    order = rng.sample(range(size), size)
    edges = [{order[index], rng.choice(order[:index])} for index in range(1, size)]
    reached, pairs = [0], []
    for parent in reached:
        for node in range(size):
            if {parent, node} in edges and node not in reached:
                reached.append(node)
                pairs.append((node, parent))
    return pairs


class Balancer:
    """Chooses options so that, over a task, none of the audit's shortcuts finds the gold."""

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
        # Only the pull of the leads counts. Their growth would favour options that tie.
        pulls = [sum(self._leads[at] * gain for at, gain in gains.items()) for gains, _ in allowed]
        gains, wrong = allowed[pulls.index(min(pulls))]
        for place, gain in gains.items():
            self._leads[place] += gain
        self._items += 1
        options, size = self._rng.sample(wrong, len(wrong)), len(wrong) + 1
        # Each letter once, before any letter again.
        self._decks[size] = self._decks[size] or self._rng.sample(range(size), size)
        options.insert(self._decks[size].pop(), gold)
        return options


def _gains(gold: Option, wrong: Sequence[Option]) -> dict[_Place, float]:
    size = len(wrong) + 1
    gains: dict[_Place, float] = {}
    for trait, chances in gold_places([option.text for option in (gold, *wrong)], 0).items():
        # Every place counts: a gold kept from being the longest must not be the second longest.
        gains |= {(trait, place, size): chances[place] - 1 / size for place in range(size)}
        gains |= {(trait, end, 0): chances[end] - 1 / size for end in (0, -1)}
    return gains
