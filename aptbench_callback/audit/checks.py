"""What is wrong with a task's rows."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

from aptbench_callback.audit import fairness
from aptbench_callback.audit.fairness import gives_away, mentions, repeats, squash
from aptbench_callback.audit.shortcuts import shortcut_scores
from aptbench_callback.base.files import read_text
from aptbench_callback.items.item_sets import ItemSet
from aptbench_callback.items.tasks import Item, Task, short_hash
from aptbench_callback.suites.aptbench.answers import options_of, split_options

_FINDINGS = (
    *("duplicate", "missing_gold", "repeated_gold", "leaked_gold", "in_shots"),
    *("later_step", "not_a_failure", "free_text", "unseen_value", "only_directory"),
)
_WEAK_POINTS = 7
_PATH = re.compile(r"[\w./-]+\.\w+")
# As built questions show a step and its result.
_STEP = re.compile(r"(?ms)^Step (\d{1,9}): (.*?)\nResult")


@dataclass
class TaskAudit:
    name: str
    rows: int
    # By kind and row: what was seen.
    findings: dict[str, dict[int, str]] = field(default_factory=lambda: {k: {} for k in _FINDINGS})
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


def audit_task(items: ItemSet, task: Task, rows: list[Item]) -> TaskAudit:
    audit = TaskAudit(task.name, len(rows))
    shots = [squash(shot) for shot in items.template(task).shots]
    is_built = task.domain == "agent" and "STEPS" in task.fields
    first_with: dict[str, Item] = {}
    choices = []
    for item in rows:
        options = options_of(item)
        first = first_with.setdefault(short_hash(squash("\0".join(item.values.values()))), item)
        if first is not item:
            other = ", with another gold" if first.gold != item.gold else ""
            audit.findings["duplicate"][item.row] = f"the prompt of row {first.row}{other}"
        faults = (*_gold_faults(item, options), *_unfair_gold(item, options, is_built))
        for kind, seen in (*faults, *_overlap(item, shots)):
            audit.findings[kind][item.row] = seen
        if task.answer == "letter" and item.gold in options and len(options) > 1:
            choices.append((list(options.values()), list(options).index(item.gold)))
    if is_built and task.name in ("agent/next_step", "agent/recovery"):
        audit.findings["later_step"] = dict(_later_steps(items, task, rows))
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


def _unfair_gold(item: Item, options: dict[str, str], is_built: bool) -> Iterator[tuple[str, str]]:
    steps = []
    if item.task.answer == "command" and (text := fairness.free_text(item.gold)):
        yield "free_text", f"the gold needs {text[:60]!r} word for word"
    elif item.task.answer == "command":
        steps = [item.gold]
    elif item.task.answer == "letter" and item.gold in options:
        gold, wrong = options[item.gold], [o for at, o in options.items() if at != item.gold]
        are_paths = all(map(_PATH.fullmatch, options.values()))
        if (is_built or are_paths) and fairness.only_with_directory(gold, wrong):
            yield "only_directory", "the gold is the only option with a directory"
        steps = [f"open {gold}"] if are_paths else re.sub(r"(?m)^\d+\. ", "", gold).split("\n")
        if len(steps) > 1 and all(option.endswith(steps[-1]) for option in wrong):
            steps[-1] = ""  # every plan ends with it
    # Other tasks may mean to test what a model knows, and their options are prose or patches.
    if is_built and (value := fairness.unseen_value("\n".join(question_fields(item)), steps)):
        yield "unseen_value", f"the question never shows {value[:60]!r}"
    shown = _STEP.findall(item.values.get("STEPS", ""))
    if item.task.name == "agent/recovery" and shown and shown[-1][1] == "(no action)":
        yield "not_a_failure", "the last step ran nothing: the scaffold refused its format"


def _later_steps(items: ItemSet, task: Task, rows: list[Item]) -> Iterator[tuple[int, str]]:
    """Wrong options that the builder took from later in the run, or that a later row shows."""
    lines = read_text(items.path(task.rows), limit_mib=1024).split("\n")
    parsed = (json.loads(line) for line in lines if line.strip())
    records = [{key.strip().lower(): value for key, value in own.items()} for own in parsed]
    taken: dict[tuple[str, str], int] = defaultdict(int)  # by run and step: the last time
    placed = []
    for item, record in zip(rows, records, strict=True):
        source, options = record.get("source"), split_options(item.values.get("CHOICES", ""))
        if isinstance(source, dict) and isinstance(step := source.get("step"), int):
            run = repr((source.get("file"), source.get("run"), item.question))
            shown = _STEP.findall(item.values["STEPS"])
            for number, action in (*shown, (step, options.pop(item.gold, ""))):
                taken[run, squash(action)] = max(taken[run, squash(action)], int(number))
            errors = record.get("errors") if record.get("generator") == "rules" else None
            placed.append((item, run, step, options, errors if isinstance(errors, dict) else {}))
    for item, run, step, wrong, errors in placed:
        for letter, text in wrong.items():
            if errors.get(letter) == ["dropped"] or taken[run, squash(text)] > step:
                yield item.row, f"the agent took option {letter} later"


def _overlap(item: Item, shots: Sequence[str]) -> Iterator[tuple[str, str]]:
    subject = squash(_subject(item) or "".join(item.values.values()))
    if numbers := [number for number, shot in enumerate(shots, start=1) if repeats(shot, subject)]:
        yield "in_shots", f"shot {numbers[0]} asks the same question"


def _subject(item: Item) -> str:
    """The row's question, or else its first field."""
    return item.question or next(iter(question_fields(item)), "")
