"""What a comparison left out or cannot speak to, in words."""

from collections.abc import Iterator, Mapping, Sequence

from aptbench_callback.stats.curves import Axis, Curve, saw_as_many_tokens
from aptbench_callback.stats.paired import KeyPanel, sizes_of
from aptbench_callback.store.results import Evaluation, ItemId
from aptbench_callback.suites.registry import key_info


def why_no_points(curves: Sequence[Curve], by: Axis) -> str:
    ends = "; ".join(
        f"{curve.run.path} ends at step {curve.evaluations[-1].step:,}" for curve in curves
    )
    return (
        f"These runs have no evaluation at the same {'step' if by == 'step' else 'token count'}: "
        f"{ends}. Try --by {'tokens' if by == 'step' else 'step'}, or --by final."
    )


def why_no_items(curves: Sequence[Curve]) -> str:
    methods = [(curve.run.path, curve.evaluations[-1].method) for curve in curves]
    described = "; ".join(f"{path} has {method.describe()}" for path, method in methods if method)
    return (
        f"Nothing is comparable: these runs scored no item under the same prompt. {described}. "
        "Score them with the same items, tasks, rows, protocol and max_context."
    )


def unlike_engines(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    methods = [evaluation.method for evaluation in evaluations if evaluation.method]
    engines = " and ".join(sorted({f"{method.backend} in {method.dtype}" for method in methods}))
    if len({method.dtype for method in methods}) > 1:
        yield (
            f"The runs were scored by {engines}. Precision alone can move a score by several "
            "percent, so score them with one dtype before you trust a gap."
        )
    elif len({method.backend for method in methods}) > 1:
        yield f"The runs were scored by {engines}, which differ a little themselves."


def evaluations_left_out(curves: Sequence[Curve], points: int) -> Iterator[str]:
    for curve in (curve for curve in curves if not curve.is_one_step):
        everything = curve.run.evaluations()
        scored = sum(evaluation.status == "ok" for evaluation in everything)
        whole = len(curve.with_items().evaluations)
        counts = {
            "with no counterpart": whole - points,
            "with damaged items": len(curve.evaluations) - whole,
            "of another series": scored - len(curve.evaluations),
            "failed or skipped": len(everything) - scored,
        }
        if reasons := ", ".join(f"{count} {why}" for why, count in counts.items() if count):
            yield f"Evaluations of {curve.run.path} left out: {reasons}."


def items_left_out(
    curves: Sequence[Curve],
    point: Sequence[Evaluation],
    panels: Mapping[str, KeyPanel],
    leaked: set[ItemId],
) -> Iterator[str]:
    rows: dict[str, set[int]] = {}
    without_items: list[str] = []
    for curve, evaluation in zip(curves, point, strict=True):
        names = [name for name, score in evaluation.scores.items() if not score.parts]
        keys = [key_info(name, evaluation.method) for name in names]
        columns = curve.item_scores(evaluation).columns
        without_items += [k.name for k in keys if k.metric and not sizes_of(k, columns)]
        keys = [key for key in keys if key.name not in without_items]
        # A task's other metrics, such as ROUGE, are on the rows of its first.
        distinct = {(key.task, key.per): key for key in reversed(keys) if key.metric}
        for key in (key for key in keys if distinct.get((key.task, key.per)) is key):
            kept = (item.row for item in sizes_of(key, columns) if item not in leaked)
            rows.setdefault(key.name, set()).update(kept)
    lost = {k: len(rows[k]) - (panels[k].items.rows if k in panels else 0) for k in rows}
    if counts := ", ".join(f"{n:,} of {len(rows[k]):,} in {k}" for k, n in lost.items() if n):
        yield (
            f"Rows left out, as not every run scored them under the same prompt: {counts}. "
            "Scores here are on the rest, and may differ from the runs' own."
        )
    if without_items:
        listed = ", ".join(dict.fromkeys(without_items))
        yield f"Not compared, as they have no value for each item: {listed}."


def unlike(
    curves: Sequence[Curve], lined: Sequence[Sequence[Evaluation]], by: Axis
) -> Iterator[str]:
    last = lined[-1]
    methods = [evaluation.method for evaluation in last if evaluation.method]
    yield from unlike_engines([evaluation for point in lined for evaluation in point])
    are_named = all(curve.is_one_step for curve in curves)
    if by == "final" and not are_named and len({evaluation.step for evaluation in last}) > 1:
        yield f"These are different steps: {', '.join(f'{e.step:,}' for e in last)}."
    windows = [evaluation.merged for evaluation in last if evaluation.merged]
    if len({(len(own.steps), own.steps[-1] - own.steps[0]) for own in windows}) > 1:
        yield "The runs' merged scores are of unlike windows of steps, which alone moves a score."
    counted = [evaluation for evaluation in last if evaluation.tokens is not None]
    if by == "step" and not all(saw_as_many_tokens(counted[0], other) for other in counted):
        yield "At the same step, the runs had seen different numbers of tokens. See --by tokens."
    trainings = filter(None, (curve.run.last_training() for curve in curves))
    schedules = [training.schedule for training in trainings if training.schedule]
    if any(schedule != schedules[0] for schedule in schedules):
        yield "The runs have different learning-rate schedules, and scores often jump in a decay."
    yield from dict.fromkeys(method.note for method in methods if method.note)
