"""Ways to guess a choice item from its options alone."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import TypeVar

from rapidfuzz.distance import Indel

_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")  # Chinese has no spaces
_COMPARED_CHARACTERS = 4000  # an edit distance takes quadratic time
_Form = TypeVar("_Form")

# For each trait, the shortcuts that pick the option with the least and with the most of it.
EXTREMES = {
    "length": ("shortest", "longest"),
    "usual length": ("most_unusual_length", "most_usual_length"),
    "shared words": ("least_alike_words", "most_alike_words"),
    "shared characters": ("least_alike_characters", "most_alike_characters"),
    "repetition": ("least_repetitive", "most_repetitive"),
    "alphabet": ("first_alphabetically", "last_alphabetically"),
}


def gold_places(options: Sequence[str], gold: int) -> dict[str, list[float]]:
    """For each trait, the gold's chance of each place when the options are sorted by it."""
    places = {}
    for trait, values in _traits(options).items():
        values = [round(value, 9) for value in values]
        below, tied = sum(value < values[gold] for value in values), values.count(values[gold])
        places[trait] = [(below <= place < below + tied) / tied for place in range(len(options))]
    return places


def shortcut_scores(rows: Sequence[tuple[Sequence[str], int]]) -> dict[str, float]:
    """Each shortcut's accuracy, from 0 to 100, on options and the gold's index among them."""
    places = [gold_places(options, gold) for options, gold in rows]
    scores = {
        name: 100 * fmean(row[trait][end] for row in places)
        for trait, names in EXTREMES.items()
        for name, end in zip(names, (0, -1), strict=True)
    }
    scores["best_letter"] = 100 * max(Counter(gold for _, gold in rows).values()) / len(rows)
    scores["last_letter"] = 100 * fmean(gold == len(options) - 1 for options, gold in rows)
    return scores


def _traits(options: Sequence[str]) -> dict[str, Sequence[float]]:
    words = [_WORD.findall(option.lower()) for option in options]
    lengths = [len(option) for option in options]
    return {
        "length": lengths,
        "usual length": _likeness(lengths, lambda a, b: -abs(a - b)),
        "shared words": _likeness([set(own) for own in words], _jaccard),
        "shared characters": _likeness(
            [option[:_COMPARED_CHARACTERS] for option in options], Indel.normalized_similarity
        ),
        "repetition": [-len(set(own)) / len(own) if own else -1 for own in words],
        "alphabet": [sorted(options).index(option) for option in options],
    }


def _likeness(forms: Sequence[_Form], alike: Callable[[_Form, _Form], float]) -> list[float]:
    totals = [0.0] * len(forms)
    for first, second in combinations(range(len(forms)), 2):
        likeness = alike(forms[first], forms[second])
        totals[first] += likeness
        totals[second] += likeness
    return totals


def _jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / (len(first | second) or 1)
