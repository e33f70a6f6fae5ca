"""Options, and how wrong ones grow out of the gold and out of one another."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal

from aptbench_callback.items.audit.leaks import squash

MOST_WRONG, FEWEST_WRONG = 5, 2
Error = Literal["dropped", "reordered", "repeated", "irrelevant", "wrong_argument"]
_FOLDERS_AND_QUOTES = re.compile(r"""(?<![\w./-])[\w./-]*/(?=[\w-]+\.\w)|["']""")
_LABEL = re.compile(r"(?<!\S)(\([A-Z]\)) ")


@dataclass(frozen=True)
class Option:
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
