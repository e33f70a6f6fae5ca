"""Wrong options by seeded rules, which need no model."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from random import Random

from aptbench_callback.items.builder import forms
from aptbench_callback.items.builder.arguments import Arguments
from aptbench_callback.items.builder.decisions import STEP_WIDTH, summary
from aptbench_callback.items.builder.options import FEWEST_WRONG, MOST_WRONG, Error, Option, grow
from aptbench_callback.items.builder.paths import is_test, paths_in, same_file
from aptbench_callback.items.builder.questions import Question
from aptbench_callback.items.builder.secrets import REDACTED
from aptbench_callback.items.builder.text import one_line
from aptbench_callback.items.trajectories.trajectory import (
    Step,
    Trajectory,
    is_sound,
    only_looks,
    writes_file,
)

_DRAWS = 6  # sets of options for each question, among which `Balance` chooses
_TRIES = 8
_FOREIGN_RUNS = 3
# The step just after the gold could often come before it, and would be no error.
_SKIPPED = 2


class RuleGenerator:
    name = "rules"

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def propose(
        self, questions: Sequence[Question], others: Sequence[Trajectory]
    ) -> list[list[list[Option]] | str]:
        return [self._draws(question, others) for question in questions]

    def _draws(self, question: Question, others: Sequence[Trajectory]) -> list[list[Option]]:
        decision, rng = question.decision, Random(f"{self._seed}:{question.decision.key}")
        sampled = rng.sample(others, min(len(others), _FOREIGN_RUNS + 1))
        foreign = [run for run in sampled if run.cluster != decision.run.cluster]
        if decision.form is forms.FILE_TO_CHANGE:
            files = _other_files(question, foreign)
            return [rng.sample(files, min(len(files), MOST_WRONG)) for _ in range(_DRAWS)]
        errors = _Errors(question, foreign, rng)
        degrade = errors.in_plan if decision.form is forms.PLAN else errors.in_step
        return [grow(question.gold, degrade, rng, _TRIES) for _ in range(_DRAWS)]


class _Errors:
    def __init__(self, question: Question, foreign: Sequence[Trajectory], rng: Random) -> None:
        run, position = question.decision.run, question.decision.position
        before, after = run.steps[:position], run.steps[position + 1 :]
        alongside = next((n for n, step in enumerate(after) if not step.batched), len(after))
        own = set(_summaries(run.steps))
        self._rng, self._gold = rng, question.gold
        self._also_right = {*question.gold.steps, *_summaries(after[: alongside + _SKIPPED - 1])}
        done = [s for s in _summaries(before[-4:]) if s not in self._also_right]
        self._steps: dict[Error, list[str]] = {
            "dropped": [
                step
                for step in _summaries([s for s in after if is_sound(s)])
                if step not in self._also_right and step not in done
            ],
            "repeated": done,
            "irrelevant": [s for other in foreign for s in _summaries(other.steps) if s not in own],
        }
        seen = [f" {path}" for path in paths_in(question.text) if 0 < path.count("/") < 4]
        self._arguments = Arguments([*_summaries(before), *seen], self._steps["irrelevant"])

    def in_step(self, parent: Option) -> Option | None:
        """A real step from elsewhere, or the parent with a wrong argument: the gold has such
        a twin no more often than any other step."""
        kinds = [kind for kind, steps in self._steps.items() if steps]
        if kinds and self._rng.random() < 0.5:
            [kind] = self._rng.choices(kinds, [1 + (kind != "irrelevant") for kind in kinds])
            return Option((self._rng.choice(self._steps[kind]),), (kind,))
        step = self._spoil(parent.steps[0])
        if step is None or step in self._also_right:
            return None
        return Option((step,), tuple(dict.fromkeys((*parent.errors, "wrong_argument"))))

    def in_plan(self, parent: Option) -> Option | None:
        edits: dict[Error, Callable[[list[str], int], set[str]]] = {
            "dropped": self._drop,
            "reordered": self._reorder,
            "wrong_argument": self._misargue,
            "irrelevant": self._digress,
            "repeated": self._repeat,
        }
        # As many plans grow as shrink. A repeat can be seen without the question, so it is rare.
        [kind] = self._rng.choices(list(edits), (3, 3, 3, 2, 1))
        steps = list(parent.steps)
        # The last step stays: a plan that does not end in `submit` is wrong at a glance.
        free = [index for index, step in enumerate(steps[:-1]) if step not in parent.touched]
        if kind in ("dropped", "reordered"):  # a plan can do without a look, or take it later
            free = [index for index in free if not only_looks(steps[index])] or free
        if "repeated" in parent.errors:  # or it would be seen in every option grown from this one
            return None
        touched = edits[kind](steps, self._rng.choice(free)) if free else set()
        if not touched or touched & parent.touched:
            return None
        errors = tuple(dict.fromkeys((*parent.errors, kind)))
        return Option(tuple(steps), errors, parent.touched | touched)

    def _drop(self, steps: list[str], index: int) -> set[str]:
        return {steps.pop(index)} if len(steps) > 2 and steps.count(steps[index]) == 1 else set()

    def _reorder(self, steps: list[str], index: int) -> set[str]:
        other = self._rng.randrange(len(steps) - 1)
        if writes_file(steps[index]) and writes_file(steps[other]):  # often good in either order
            return set()
        steps[index], steps[other] = steps[other], steps[index]
        return {steps[index], steps[other]} if steps[index] != steps[other] else set()

    def _misargue(self, steps: list[str], index: int) -> set[str]:
        right, wrong = steps[index], self._spoil(steps[index])
        if wrong is None:
            return set()
        steps[index] = wrong
        return {right, wrong}

    def _digress(self, steps: list[str], index: int) -> set[str]:
        if not self._steps["irrelevant"]:
            return set()
        steps.insert(index, self._rng.choice(self._steps["irrelevant"]))
        return {steps[index]}

    def _repeat(self, steps: list[str], index: int) -> set[str]:
        steps.insert(self._rng.randint(index + 1, len(steps) - 1), steps[index])
        return {steps[index]}

    def _spoil(self, step: str) -> str | None:
        wrong = self._arguments.spoil(step, self._rng)
        return one_line(wrong, STEP_WIDTH + 2) if wrong and wrong != step else None


def _summaries(steps: Sequence[Step]) -> list[str]:
    calls = (summary(step) for step in steps if step.kind == "call" and step.action)
    return [text for text in dict.fromkeys(calls) if REDACTED not in text]


def _other_files(question: Question, foreign: Sequence[Trajectory]) -> list[Option]:
    """Files that the run met before its edit and never changed, as like the gold as can be."""
    decision, gold = question.decision, question.gold.text
    run, shown = decision.run, paths_in(question.text)
    met = [
        run.task,
        *(t for s in run.steps[: decision.position] for t in (s.action, s.observation)),
    ]
    elsewhere = [path for other in foreign for path in other.changed_files]
    kinds: dict[str, Error] = dict.fromkeys(paths_in("\n".join(met)), "wrong_argument")
    writes = (step.action[:STEP_WIDTH] for step in run.steps if writes_file(step.action))
    changed = [*run.changed_files, *paths_in("\n".join(writes))]
    files: list[str] = []
    for path in sorted([*kinds, *elsewhere], key=lambda path: "/" not in path):
        same_type = PurePosixPath(path).suffix == PurePosixPath(gold).suffix
        if same_type and not any(same_file(path, other) for other in changed + files):
            files.append(path)

    def is_shown(path: str) -> bool:
        return any(same_file(path, other) for other in shown)

    # Neither "the one that the question names" nor "the one that it does not" may be the gold.
    for suits in (
        lambda path: is_shown(path) == is_shown(gold),
        lambda path: ("/" in path) == ("/" in gold),
        lambda path: path in kinds,
        lambda path: is_test(path) == is_test(gold),
    ):
        if len(suitable := list(filter(suits, files))) >= FEWEST_WRONG:
            files = suitable
    return [Option((path,), (kinds.get(path, "irrelevant"),)) for path in files]
