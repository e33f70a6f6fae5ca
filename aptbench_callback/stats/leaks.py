"""The items that a verdict leaves out: those that leaked into any run, or that a file lists."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import OFFICIAL_ITEMS
from aptbench_callback.items.exclusions import excluded_rows, read_exclusions
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.stats.curves import Curve, parts_of
from aptbench_callback.stats.estimates import ERROR_RATE, Estimate
from aptbench_callback.stats.paired import jackknife_table
from aptbench_callback.store.results import LEAKED, Evaluation, ItemId


def last_checked(curve: Curve, up_to: float = math.inf) -> Evaluation | None:
    checked = (e for e in reversed(curve.evaluations) if LEAKED in e.scores and e.step <= up_to)
    return next((e for e in checked if curve.item_scores(e).is_readable), None)


def is_checked(curve: Curve, step: int) -> bool:
    """Whether every step up to this one was checked for leaks."""
    last = last_checked(curve, step)
    return bool(last and last.step == step and "unchecked_steps" not in last.health)


def leaked_items(runs: Iterable[tuple[Curve, float]]) -> set[ItemId]:
    """Into any of these runs, each up to its step."""
    found = set()
    for curve, step in runs:
        if (checked := last_checked(curve, step)) and checked.scores[LEAKED].value:
            columns = curve.item_scores(checked).columns
            for items in columns.index.by_task.values():
                found |= {item for item, at in items.items() if columns.metrics[LEAKED][at] == 1}
    return found


def listed_items(path: Path, curves: Sequence[Curve]) -> set[ItemId]:
    """Those of these runs that an `exclude` file lists."""
    listed, found = read_exclusions(path), set()
    if listed.runs and not listed.clusters:
        raise UsageError(
            f"--exclude: {path} is older than this flag. Write it again with the audit."
        )
    for source in {a.settings.get("items") for curve in curves for a in curve.run.attempts()[-1:]}:
        if listed.tasks and source not in (None, "none"):
            _require_same_rows(path, str(source), list(listed.tasks))
    for curve in curves:
        for latest in curve.with_items().evaluations[-1:]:
            for task, items in curve.item_scores(latest).columns.index.by_task.items():
                rows = listed.tasks[task].rows if task in listed.tasks else ()
                found |= {i for i in items if i.row in rows or i.cluster in listed.clusters}
    return found


def _require_same_rows(path: Path, source: str, tasks: list[str]) -> None:
    """A row's number means nothing among other rows."""
    try:
        items = open_items(source, tasks if source in OFFICIAL_ITEMS else None)
    except UsageError:
        logger.warning(f"{path} is taken on trust: the run's items, {source}, cannot be opened.")
    else:
        excluded_rows(str(path), items)


def without(curve: Curve, items: Collection[ItemId], keys: Iterable[str]) -> Curve:
    """With these keys alone, scored on the other items. A key with none left is dropped."""
    if not items:
        return curve
    curve = curve.with_items()
    clean = [e.model_copy(update={"scores": {}}) for e in curve.evaluations]
    for key in keys:
        scored = [(e, c) for e, c in zip(curve.evaluations, clean, strict=True) if key in e.scores]
        stored = [evaluation for evaluation, _ in scored]
        parts, scores = parts_of(key, stored), [*map(curve.item_scores, stored)]
        if scored and (table := jackknife_table(scores, parts, lambda _, item: item not in items)):
            for (evaluation, copy), row in zip(scored, table.table, strict=True):
                value, margin = float(row[0]), Estimate.of(row, table, None).margin(ERROR_RATE / 2)
                stored_score = evaluation.scores[key]
                copy.scores[key] = replace(
                    stored_score,
                    value=value,
                    low=value - margin,
                    high=value + margin,
                    scored=table.rows,
                )
    return Curve(curve.run, clean, is_one_step=curve.is_one_step)
