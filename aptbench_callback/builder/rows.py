"""From runs to the shots and rows of each task."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, count, islice
from operator import length_hint
from random import Random
from typing import Any, NamedTuple, Protocol

from aptbench_callback.audit.arguments import form_of
from aptbench_callback.audit.fairness import mentions, only_with_directory, repeats, squash
from aptbench_callback.base.log import OnProgress
from aptbench_callback.builder.decisions import TEMPLATES, Decision, TaskTemplate, decisions
from aptbench_callback.builder.options import FEWEST_WRONG, MOST_WRONG, Balancer, Drawn, Option
from aptbench_callback.builder.questions import LEAKED, TOO_LONG, LeftOut, Question, QuestionWriter
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories.text import CountTokens
from aptbench_callback.trajectories.trajectory import Trajectory

_SHOTS = 3
_COSTLY_TRIES = 4 * _SHOTS
_ROOMY_SHOT = 680  # tokens
# The share of all decisions that may be given up: for a task's first shot, and for its others.
_FOR_FIRST_SHOT, _FOR_MORE_SHOTS = 1 / 3, 1 / 10
_MOST_ALIKE = 2  # or half of the golds would be "run the script that was just written"
_BATCH = 64
_SETS_WEIGHED = 12
_SHORTCUT = "a shortcut would find its gold"
_LETTERS = "ABCDEF"


class Generator(Protocol):
    name: str
    is_costly: bool  # so a question that gives no item is not replaced by another

    def propose(self, questions: Sequence[Question], others: Sequence[Trajectory]) -> list[Drawn]:
        """Wrong options for each question. Irrelevant steps may be taken from `others`."""


@dataclass(frozen=True)
class BuildSettings:
    generator: Generator
    count: CountTokens
    max_tokens: int
    limit: int
    seed: int


class Row(NamedTuple):
    run: Trajectory
    fields: dict[str, Any]


@dataclass
class BuiltTask:
    template: TaskTemplate
    queue: list[Decision]
    shots: list[Row] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # decisions, by reason


def build_tasks(
    runs: Sequence[Trajectory], settings: BuildSettings, progress: OnProgress
) -> list[BuiltTask]:
    runs = sorted(runs, key=lambda run: run.key)  # whatever order the files came in
    everything = [decision for run in runs for decision in decisions(run)]
    tasks = [
        BuiltTask(template, _spread(own, settings.seed))
        for template in TEMPLATES
        if (own := [decision for decision in everything if decision.template is template])
    ]
    held_out = _HeldOut(everything)
    # Rare tasks choose first, since their runs can give the common ones shots as well.
    for task in sorted(tasks, key=lambda task: len(task.queue)):
        task.shots = _shots(task.queue, held_out, settings)
    scored, waiting = held_out.others(runs), [iter(task.queue) for task in tasks]
    progress(0, len(everything))
    for task, queue in zip(tasks, waiting, strict=True):
        # By batch: most decisions are refused at once, and would make the time left look like 0.
        for _ in _add_rows(task, queue, scored, settings):
            progress(len(everything) - sum(map(length_hint, waiting)), len(everything))
    return tasks


def _spread(unordered: Iterable[Decision], seed: int) -> list[Decision]:
    """A seeded shuffle that takes one from each cluster before a second from any."""
    turns: dict[str, Iterator[int]] = defaultdict(count)
    shuffled = sorted(unordered, key=lambda decision: short_hash(f"{seed}:{decision.key}"))
    return sorted(shuffled, key=lambda decision: next(turns[decision.run.cluster]))


def _shots(queue: list[Decision], held_out: "_HeldOut", settings: BuildSettings) -> list[Row]:
    # Three shots take about as many tokens as one item.
    budget = max(settings.max_tokens // _SHOTS, min(settings.max_tokens, _ROOMY_SHOT))
    maker = _RowMaker(settings, budget, f"shots:{queue[0].template.name}")
    shots: list[Row] = []
    offered = (
        decision
        for decision in sorted(queue, key=lambda d: held_out.cost(d.run.cluster))
        if held_out.can_spare(decision.run.cluster, first_shot=not shots)
    )
    tries = _COSTLY_TRIES if settings.generator.is_costly else None
    for question in islice(maker.questions(offered, {d.run.key for d in queue}, shots=""), tries):
        shots += maker.rows([question], others=[])  # no step of a scored run is in a shot
        held_out.clusters.update(shot.run.cluster for shot in shots)
        if len(shots) == _SHOTS:
            break
    return shots


def _add_rows(
    task: BuiltTask, queue: Iterator[Decision], scored: list[Trajectory], settings: BuildSettings
) -> Iterator[None]:
    """Yields after each batch."""
    maker = _RowMaker(settings, settings.max_tokens, task.template.name)
    shots = squash("".join(task.template.shot(shot.fields) for shot in task.shots))
    questions = maker.questions(queue, {run.key for run in scored}, shots)
    tried = 0
    while batch := list(islice(questions, min(_BATCH, settings.limit - tried))):
        task.rows += maker.rows(batch, scored)
        tried = tried + len(batch) if settings.generator.is_costly else len(task.rows)
        yield
    task.rows.sort(key=lambda row: (row.run.key, row.fields["source"]["step"]))
    task.left_out = maker.left_out + Counter({"over --limit": len(list(queue))})


class _HeldOut:
    """The runs that are kept for shots. A cluster that gives any shot gives no item."""

    def __init__(self, everything: Sequence[Decision]) -> None:
        self.clusters: set[str] = set()
        self._sizes = Counter(decision.run.cluster for decision in everything)
        self._total = len(everything)
        self._sources: dict[TaskTemplate, set[str]] = defaultdict(set)
        for decision in everything:
            self._sources[decision.template].add(decision.run.cluster)

    def cost(self, cluster: str) -> float:
        """For choosing among clusters. Where there are many, small ones are not preferred."""
        if cluster in self.clusters:
            return 0
        return max(self._sizes[cluster] / self._total, _FOR_MORE_SHOTS)

    def others(self, runs: Sequence[Trajectory]) -> list[Trajectory]:
        """The runs to score. Two agents may have been given one task within different words."""
        shown = {squash(run.task) for run in runs if run.cluster in self.clusters}
        return [
            run
            for run in runs
            for task in [squash(run.task)]
            if not any(task == own or repeats(own, task) or repeats(task, own) for own in shown)
        ]

    def can_spare(self, cluster: str, *, first_shot: bool) -> bool:
        if cluster in self.clusters:
            return True
        held = self.clusters | {cluster}
        share = sum(self._sizes[own] for own in held) / self._total
        # A rare task is worth more without shots than without items.
        starves = any(
            cluster in own and len(own) - len(own & held) < 2 for own in self._sources.values()
        )
        return share <= (_FOR_FIRST_SHOT if first_shot else _FOR_MORE_SHOTS) and not starves


class _RowMaker:
    def __init__(self, settings: BuildSettings, max_tokens: int, name: str) -> None:
        self._writer = QuestionWriter(settings.count, max_tokens)
        self._generator = settings.generator
        self._balancer = Balancer(Random(f"{settings.seed}:{name}"))
        self._asked: set[str] = set()
        self._alike: Counter[tuple[str, str]] = Counter()
        self.left_out: Counter[str] = Counter()

    def questions(self, todo: Iterable[Decision], runs: set[str], shots: str) -> Iterator[Question]:
        """Of the runs with these keys. `shots` is the squashed text that will precede each."""
        for decision in todo:
            kind = decision.run.key, form_of(decision.gold[0])
            try:
                if decision.run.key not in runs:
                    raise LeftOut("its run is kept for the shots")
                if self._alike[kind] == _MOST_ALIKE:
                    raise LeftOut("its run has enough questions like it")
                question = self._writer.write(decision)
                if (text := short_hash(squash(question.text))) in self._asked:
                    raise LeftOut("another item has the same question")
                self._asked.add(text)
                self._alike[kind] += 1
                # Tasks that differ only where they were shortened are one task to the model.
                if repeats(shots, squash(question.fields["query"])):
                    raise LeftOut("a shot has the same task")
                yield question
            except LeftOut as reason:
                self.left_out[str(reason)] += 1

    def rows(self, questions: Sequence[Question], others: Sequence[Trajectory]) -> Iterator[Row]:
        if questions[0].decision.template.answer != "letter":
            yield from (self._row(each, {"answer": each.gold.text}) for each in questions)
            return
        proposed = self._generator.propose(questions, others)
        for question, drawn in zip(questions, proposed, strict=True):
            try:
                yield self._choice_row(question, drawn)
            except LeftOut as reason:
                self.left_out[str(reason)] += 1

    def _choice_row(self, question: Question, drawn: Drawn) -> Row:
        if isinstance(drawn, str):
            raise LeftOut(drawn)
        options = dict(zip(_LETTERS, self._choose(question, drawn), strict=False))
        choices = "\n".join(f"({letter}) {option.text}" for letter, option in options.items())
        if self._writer.room_after(question.decision, question.fields | {"choices": choices}) < 0:
            raise LeftOut(TOO_LONG)
        answer = next(letter for letter, option in options.items() if not option.errors)
        errors = {letter: option.errors for letter, option in options.items() if option.errors}
        return self._row(question, {"choices": choices, "answer": answer, "errors": errors})

    def _choose(self, question: Question, drawn: list[list[Option]]) -> list[Option]:
        """As many wrong options as fit, give nothing away, and keep the task balanced."""
        size = cache(lambda option: self._writer.count(f"\n(A) {option.text}"))
        is_quoted = cache(lambda option: mentions(question.text, option.text))
        gold, reason = question.gold, "too few wrong options could be made"
        later = question.decision.run.steps[question.decision.shown :]
        also_right = {Option((step.action,)).gist for step in later}
        drawn = [[option for option in wrong if option.gist not in also_right] for wrong in drawn]
        hard = set(filter(question.is_hard, {option for wrong in drawn for option in wrong}))
        for number in range(MOST_WRONG, FEWEST_WRONG - 1, -1):
            sets = [subset for wrong in drawn for subset in combinations(wrong, number)]
            sets = [s for s in sets if not hard or hard.intersection(s)]
            fitting = [s for s in sets if sum(map(size, (gold, *s))) <= question.room]
            fair = [s for s in fitting if not is_quoted(gold) or any(map(is_quoted, s))]
            fair = [s for s in fair if not only_with_directory(gold.text, (o.text for o in s))]
            weighed = fair[:: len(fair) // _SETS_WEIGHED or 1]
            if options := self._balancer.choose(gold, weighed):
                return options
            if sets:
                reason = _SHORTCUT if fair else LEAKED if fitting else TOO_LONG
        raise LeftOut(reason)

    def _row(self, question: Question, answers: dict[str, Any]) -> Row:
        decision, run = question.decision, question.decision.run
        source = {"file": run.source, "run": run.id, "format": run.format}
        about = {
            "cluster": run.cluster,
            "source": source | {"step": decision.position + 1},
            "generator": self._generator.name if "choices" in answers else None,
        }
        return Row(run, question.fields | answers | about)
