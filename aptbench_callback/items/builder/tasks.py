"""From runs to the shots and rows of each task."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from random import Random

from aptbench_callback.items.audit.leaks import repeats, squash
from aptbench_callback.items.builder.assembly import Assembly, Generator, Row
from aptbench_callback.items.builder.decisions import Decision, decisions
from aptbench_callback.items.builder.forms import FORMS, Form
from aptbench_callback.items.builder.questions import Question, Wording
from aptbench_callback.items.builder.split import ShotClusters, spread
from aptbench_callback.items.builder.text import CountTokens
from aptbench_callback.items.trajectories.trajectory import Trajectory

SHOTS = 3
_SHOT_TRIES = 4 * SHOTS  # each of them may cost requests to an LLM
_ROOMY_SHOT = 680  # tokens


@dataclass(frozen=True)
class Recipe:
    generator: Generator
    count: CountTokens
    max_tokens: int
    limit: int
    seed: int


@dataclass
class BuiltTask:
    form: Form
    shots: list[Row] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # decisions, by reason


def build_tasks(
    runs: Sequence[Trajectory], recipe: Recipe, progress: Callable[[int, int], None]
) -> list[BuiltTask]:
    runs = sorted(runs, key=lambda run: run.key)  # whatever order the files came in
    everything = [decision for run in runs for decision in decisions(run)]
    queues = {f: spread((d for d in everything if d.form is f), recipe.seed) for f in FORMS}
    tasks = [BuiltTask(form) for form in FORMS if queues[form]]
    clusters = ShotClusters(everything)
    # Rare tasks choose first, since their runs can give the common ones shots as well.
    for task in sorted(tasks, key=lambda task: len(queues[task.form])):
        task.shots = _shots(queues[task.form], clusters, recipe)
    scored = clusters.others(runs)
    done, total = 0, sum(min(len(queue), recipe.limit) for queue in queues.values())
    for task in tasks:
        for row in _rows(task, queues[task.form], scored, recipe):
            task.rows.append(row)
            progress(done := done + 1, total)
        task.rows.sort(key=lambda row: (row.run.key, row.fields["source"]["step"]))
    return tasks


def _shots(queue: list[Decision], clusters: ShotClusters, recipe: Recipe) -> list[Row]:
    # Three shots take about as many tokens as one item.
    budget = max(recipe.max_tokens // SHOTS, min(recipe.max_tokens, _ROOMY_SHOT))
    rng = Random(f"{recipe.seed}:shots:{queue[0].form.name}")
    assembly = Assembly(Wording(recipe.count, budget), recipe.generator, rng)
    shots: list[Row] = []
    offered = (
        decision
        for decision in sorted(queue, key=lambda d: clusters.cost(d.run.cluster))
        if clusters.can_spare(decision.run.cluster, first_shot=not shots)
    )
    for question in islice(assembly.questions(offered), _SHOT_TRIES):
        shots += assembly.rows([question], others=[])  # no step of a scored run is in a shot
        clusters.held.update(shot.run.cluster for shot in shots)
        if len(shots) == SHOTS:
            break
    return shots


def _rows(
    task: BuiltTask, queue: list[Decision], scored: Sequence[Trajectory], recipe: Recipe
) -> Iterator[Row]:
    rng = Random(f"{recipe.seed}:{task.form.name}")
    assembly = Assembly(Wording(recipe.count, recipe.max_tokens), recipe.generator, rng)
    keys = {run.key for run in scored}
    own = [decision for decision in queue if decision.run.key in keys]
    shown = squash("".join(task.form.shot(shot.fields) for shot in task.shots))

    def is_new(question: Question) -> bool:
        """Tasks that differ only where they were shortened are one task to the model."""
        is_shown = repeats(shown, squash(question.fields["query"]))
        assembly.left_out["a shot has the same task"] += is_shown
        return not is_shown

    waiting = iter(own)
    yield from assembly.rows(
        islice(filter(is_new, assembly.questions(waiting)), recipe.limit), scored
    )
    task.left_out = assembly.left_out + Counter(
        {"its run is kept for the shots": len(queue) - len(own), "over --limit": len(list(waiting))}
    )
