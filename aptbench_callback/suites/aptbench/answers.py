"""APTBench's rules for reading a prediction out of a model's output."""

import re

from aptbench_callback.items.tasks import AnswerKind

# What follows the gold answer in a shot.
TERMINATORS = {"command": "\n", "phrase": "]", "letter": ")", "letter set": ")"}

_LONE_LETTER = re.compile(r"\b([A-Za-z])[)\n]")


def extract(kind: AnswerKind, output: str) -> str | None:
    output = output.strip()
    if kind == "letter":
        found = _LONE_LETTER.search(output.replace("*", ""))
        return found[1] if found else None
    before, terminator, _ = output.partition(TERMINATORS[kind])
    if kind == "command":
        return (before.partition(";")[0] if terminator else before).strip()
    return before.strip() if terminator else None


def is_correct(kind: AnswerKind, prediction: str | None, gold: str) -> bool:
    if not prediction:
        return False
    if kind == "letter set":
        return set(prediction.split(",")) == set(gold.split(","))
    return prediction == gold


def is_settled(kind: AnswerKind, output: str) -> bool:
    """Whether the prediction is the same whatever is generated after this output."""
    output = output.rstrip("\ufffd")  # half a character may yet turn out to be white space
    if kind != "command":
        return extract(kind, output) is not None
    line, newline, rest = output.lstrip().partition("\n")
    # A `;` cuts the line only if text follows the newline, since the output is stripped first.
    return bool(newline) and (";" not in line or bool(rest.strip()))


def split_options(choices: str) -> dict[str, str]:
    """Options begin at `(A) `, `(B) `… in order, each at the start or after white space."""
    labels: dict[str, re.Match[str]] = {}
    position = 0
    for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ":
        if not (label := re.compile(rf"(?<!\S)\({letter}\) ").search(choices, position)):
            break
        labels[letter], position = label, label.end()
    ends = [*(label.start() for label in labels.values()), len(choices)][1:]
    return {
        letter: choices[label.end() : end].strip()
        for (letter, label), end in zip(labels.items(), ends, strict=True)
    }
