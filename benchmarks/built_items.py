"""Draws built items to read, and scores a guess that only matches words.

python benchmarks/built_items.py ITEMS --seed 2026 > sample.txt
"""

import argparse
import re
from random import Random
from statistics import fmean

from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.tasks import render
from aptbench_callback.suites.aptbench.answers import split_options


def word_matching(options: dict[str, str], gold: str, question: str, context: str) -> float:
    """Picks the option that is no earlier step and has most of its words in the context."""
    words = set(re.findall(r"\w+", context))
    scores = {
        letter: (text not in question, fmean(word in words for word in re.findall(r"\w+", text)))
        for letter, text in options.items()
    }
    best = [letter for letter, score in scores.items() if score == max(scores.values())]
    return (gold in best) / len(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=50)
    arguments = parser.parse_args()
    items = open_items(arguments.items, None)
    rows = [row for task in items.tasks for row in items.rows(task)]
    for row in Random(arguments.seed).sample(rows, min(arguments.count, len(rows))):
        prompt = render(items.template(row.task), row, shots=0)
        print(f"===== {row.task.name}, row {row.row}\n{prompt}{row.gold}\n")
    scores = []
    for row in rows:
        if options := split_options(row.values.get("CHOICES", "")):
            question = f"{row.values['TASK']}\n{row.values['STEPS']}"
            contexts = question, question.rpartition("\nStep ")[2]
            guesses = (word_matching(options, row.gold, question, own) for own in contexts)
            scores.append((1 / len(options), *guesses))
    chance, whole, last = map(fmean, zip(*scores, strict=True))
    print(
        f"===== Matching words on {len(scores)} choice items: {whole:.0%} with the whole question, "
        f"{last:.0%} with its last step. Chance: {chance:.0%}."
    )


if __name__ == "__main__":
    main()
