"""What is wrong with a task's rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

from aptbench_callback.items.answers import split_options
from aptbench_callback.items.audit.leaks import gives_away, mentions, repeats, squash
from aptbench_callback.items.audit.shortcuts import shortcut_scores
from aptbench_callback.items.tasks import Item, Task, Template, short_hash

FINDINGS = ("duplicate", "missing_gold", "repeated_gold", "leaked_gold", "in_shots", "in_corpus")
_WEAK_POINTS = 7


@dataclass
class TaskAudit:
    task: Task
    rows: list[Item]
    findings: dict[str, dict[int, str]]  # by kind and row: what was seen
    letters: dict[str, int] = field(default_factory=dict)  # rows, by their gold letter
    choices: int = 0  # rows with one gold among several options, which the rest is about
    chance: float | None = None
    shortcuts: dict[str, float] = field(default_factory=dict)

    def reasons(self) -> dict[int, list[str]]:
        rows = sorted({row for found in self.findings.values() for row in found})
        return {row: [k for k, found in self.findings.items() if row in found] for row in rows}

    def strong_shortcuts(self) -> list[str]:
        """Those that beat chance by enough to matter, and by more than luck would."""
        if self.chance is None:
            return []
        error = math.sqrt(self.chance * (100 - self.chance) / self.choices)
        luck = NormalDist().inv_cdf(1 - 0.05 / len(self.shortcuts)) * error
        bar = self.chance + max(_WEAK_POINTS, luck)
        return [name for name, score in self.shortcuts.items() if score >= bar]


def audit_task(task: Task, template: Template, rows: list[Item]) -> TaskAudit:
    audit = TaskAudit(task, rows, {kind: {} for kind in FINDINGS if kind != "in_corpus"})
    shots = [squash(shot) for shot in template.shots]
    first_with: dict[str, Item] = {}
    choices = []
    for item in rows:
        options = split_options(item.values.get("CHOICES", ""))
        first = first_with.setdefault(short_hash(squash("\0".join(item.values.values()))), item)
        if first is not item:
            other = ", with another gold" if first.gold != item.gold else ""
            audit.findings["duplicate"][item.row] = f"the prompt of row {first.row}{other}"
        for kind, seen in (*_gold_faults(item, options), *_overlap(item, shots)):
            audit.findings[kind][item.row] = seen
        if task.answer == "letter" and item.gold in options and len(options) > 1:
            choices.append((list(options.values()), list(options).index(item.gold)))
    if task.answer.startswith("letter"):
        audit.letters = dict(sorted(Counter(g for i in rows for g in i.gold.split(",")).items()))
    if choices:
        audit.choices, audit.shortcuts = len(choices), shortcut_scores(choices)
        audit.chance = 100 * fmean(1 / len(options) for options, _ in choices)
    return audit


def question_fields(item: Item) -> list[str]:
    return [value for name, value in item.values.items() if name != "CHOICES"]


def _gold_faults(item: Item, options: dict[str, str]) -> Iterator[tuple[str, str]]:
    kind, question = item.task.answer, "\n".join(question_fields(item))
    if not item.gold.strip():
        yield "missing_gold", "the gold is empty"
    elif kind.startswith("letter") and not set(item.gold.split(",")) <= set(options):
        yield "missing_gold", f"the gold is {item.gold}, of {''.join(options) or 'no options'}"
    elif kind == "letter":
        wrong = {letter: text for letter, text in options.items() if letter != item.gold}
        if twins := [letter for letter, text in wrong.items() if text == options[item.gold]]:
            yield "repeated_gold", f"option {twins[0]} has the gold's text"
        elif gives_away(question, options[item.gold], wrong.values()):
            yield "leaked_gold", "the question holds the gold's text, and no other option's"
    elif kind == "command" and mentions(question, item.gold):
        yield "leaked_gold", "the question holds the command"
    # A phrase is meant to be found in the evidence, so only the question itself counts.
    elif kind == "phrase" and mentions(_subject(item), item.gold):
        yield "leaked_gold", "the question holds the answer"


def _overlap(item: Item, shots: Sequence[str]) -> Iterator[tuple[str, str]]:
    subject = squash(_subject(item) or "".join(item.values.values()))
    if numbers := [number for number, shot in enumerate(shots, start=1) if repeats(shot, subject)]:
        yield "in_shots", f"shot {numbers[0]} asks the same question"


def _subject(item: Item) -> str:
    """The row's question, or else its first field."""
    return item.question or next(iter(question_fields(item)), "")
