"""The models of an analysis, with their scores, from tables and run folders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import shipped
from aptbench_callback.items.item_sets import official_manifest
from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.reports.score_table import read_scores
from aptbench_callback.stats.curves import Curve, like_curves, parts_of, run_names
from aptbench_callback.stats.paired import jackknife_table
from aptbench_callback.store.results import ItemId
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.aptbench.scores import definitions, possible_keys
from aptbench_callback.suites.base import BPB
from aptbench_callback.suites.registry import key_info

SIZE = "params_b"
Scores = dict[str, dict[str, float]]  # by model, then by key or column


@dataclass
class Models:
    scores: Scores = field(default_factory=dict)
    ours: list[str] = field(default_factory=list)  # the keys that our suites score
    others: list[str] = field(default_factory=list)  # the tables' other columns
    official: list[str] = field(default_factory=list)  # runs that are comparable with the paper
    faults: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def paper_scores() -> Scores:
    table = read_scores(shipped("items") / "paper_scores.csv")
    return {name: _with_aggregates(scores) for name, scores in table.models.items()}


def gather(paths: Sequence[Path], longest: int) -> Models:
    models, aggregates = Models(), _aggregates()
    for path in (path for path in paths if not path.is_dir()):
        table = read_scores(path)
        models.faults |= table.faults
        models.notes += [f"The row {name!r} is no model, and is left out." for name in table.sums]
        for name, scores in table.models.items():
            known = models.scores.setdefault(name, {})
            if clash := [key for key in scores if known.get(key, scores[key]) != scores[key]]:
                raise UsageError(f"{path}: {name} has another {clash[0]} in an earlier table.")
            known |= scores
    benchmark = {*possible_keys(official_manifest().tasks), *aggregates}
    if broken := [fault for key, fault in models.faults.items() if key in benchmark | {SIZE}]:
        raise UsageError(broken[0])
    columns = dict.fromkeys(key for scores in models.scores.values() for key in scores)
    models.others = [key for key in columns if key not in benchmark and key != SIZE]
    models.scores = {name: _with_aggregates(scores) for name, scores in models.scores.items()}
    models.ours = [key for key in aggregates if any(key in own for own in models.scores.values())]
    if folders := [path for path in paths if path.is_dir()]:
        _add_runs(models, like_curves([*map(RunFolder.open, folders)]), longest)
    return models


def _aggregates() -> dict[str, list[str]]:
    """The run's own aggregates, and each ability without its long tasks."""
    tasks = official_manifest().tasks
    whole, short = definitions(tasks), definitions([task for task in tasks if not task.long])
    defined: dict[str, list[str]] = {}
    for end in ("", BPB):
        for name in ("swe", "dr", *ABILITIES, "overall"):
            defined |= {name + end: whole[name + end], f"{name}_short{end}": short[name + end]}
    return defined


def _with_aggregates(scores: dict[str, float]) -> dict[str, float]:
    whole = {key: parts for key, parts in _aggregates().items() if set(parts) <= scores.keys()}
    return {key: fmean(scores[part] for part in parts) for key, parts in whole.items()} | scores


def _add_runs(models: Models, curves: Sequence[Curve], longest: int) -> None:
    """Each run's last evaluation, on the items that all of them share."""
    latest = [curve.evaluations[-1] for curve in curves]
    names = _names_in_tables(models, curves)
    models.official = [
        name
        for name, evaluation in zip(names, latest, strict=True)
        if evaluation.method and evaluation.method.comparable_with_paper
    ]
    if len(models.official) < len(curves):
        if models.ours:
            models.notes.append(
                "Not every run is a full official result, so the tables' own APTBench scores, "
                "which would not be comparable, are left out."
            )
        models.ours, kept = [], {*models.others, SIZE}
        models.scores = {
            name: {key: value for key, value in models.scores.get(name, {}).items() if key in kept}
            for name in names
        }
    scores = [curve.item_scores(curve.evaluations[-1]) for curve in curves]
    long = {
        (record.task, record.row)
        for own in scores
        for record in own.run.items(own.evaluation)
        if (record.prompt_tokens or 0) > longest
    }

    def is_short(part: str, item: ItemId) -> bool:
        return (part.partition(":")[0].removesuffix(BPB), item.row) not in long

    def add(key: str, values: Sequence[float]) -> None:
        models.ours += [key] * (key not in models.ours)
        for name, value in zip(names, values, strict=True):
            models.scores.setdefault(name, {})[key] = value

    defined = {key: parts_of(key, latest) for key in latest[0].scores if key_info(key).headline}
    scored = {part for parts in defined.values() for part in parts}
    official = {key: parts for key, parts in _aggregates().items() if scored & set(parts)}
    defined, partial = official | defined, list[str]()
    for key, parts in defined.items():
        if not (whole := jackknife_table(scores, parts)):
            continue
        add(key, whole.table[:, 0].tolist())
        score = latest[0].scores.get(key)
        if (of := len({*parts, *(score.missing if score else [])})) > len(whole.parts):
            partial.append(f"{key} {len(whole.parts)}/{of}")
        short = jackknife_table(scores, parts, is_short)
        if short and short.rows < whole.rows:
            add(f"{key}<={longest}", short.table[:, 0].tolist())
    if not models.ours:
        raise UsageError("Nothing is comparable: these runs scored no item under the same prompt.")
    steps = ", ".join(f"{name} at step {e.step:,}" for name, e in zip(names, latest, strict=True))
    models.notes.append(f"The runs are {steps}.")
    if partial:
        models.notes.append(f"These are means of only some of their scores: {', '.join(partial)}.")
    if len({evaluation.method and evaluation.method.fingerprint for evaluation in latest}) > 1:
        models.notes.append("Scores are on the items that all runs scored under the same prompt.")
    models.notes += dict.fromkeys(e.method.note for e in latest if e.method and e.method.note)


def _names_in_tables(models: Models, curves: Sequence[Curve]) -> list[str]:
    """A table may name a run by its folder or by its path, in any letter case."""
    by_name = {name.lower(): name for name in models.scores}
    by_path = {Path(name).absolute(): name for name in models.scores}
    names = [
        by_name.get(own.lower()) or by_path.get(c.run.path) or by_path.get(c.run.path.parent) or own
        for own, c in zip(run_names([curve.run for curve in curves]), curves, strict=True)
    ]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{repeated[0]} is named twice.")
    if models.scores and (absent := [name for name in names if name not in models.scores]):
        models.notes.append(f"No table has a row for {', '.join(absent)}.")
    return names
