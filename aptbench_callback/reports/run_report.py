"""The page of `aptbench report`."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports.curve_charts import curve_charts
from aptbench_callback.reports.page import COLOURS, write_page
from aptbench_callback.reports.tables import Table
from aptbench_callback.reports.verdicts import step_table, summary
from aptbench_callback.stats.changes import largest_changes
from aptbench_callback.stats.compare import Comparison, IncomparableError
from aptbench_callback.stats.curves import Axis, Curve, require_tokens
from aptbench_callback.stats.mixes import Mix, run_names
from aptbench_callback.store.questions import read_questions, shortened
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.suites.keys import UNREADABLE
from aptbench_callback.trackers.console import log_line, number, score_details
from aptbench_callback.trackers.ladder_table import DISCLAIMER
from aptbench_callback.trackers.samples import bits_per_byte, correct, sample

_SAMPLES, _CHANGES, _CHARACTERS = 34, 20, 4000


class Inspected(NamedTuple):
    title: str
    question: str
    gold: str
    answers: Table


def write_report(
    path: Path, mixes: Sequence[Mix], *, by: Axis, key: str | None, last: int
) -> list[str]:
    """Returns the verdict's lines."""
    curves = [curve for mix in mixes for curve in mix.seeds]
    require_tokens(curves, by)
    comparison, verdicts, lines = None, None, list[str]()
    if len(mixes) > 1:
        try:
            comparison = Comparison(mixes, by=by, key=key, last=last)
            lines, verdicts = summary(comparison)
        except IncomparableError as error:  # each run's own curves are still worth a page
            lines = ["No verdict, and the curves below cannot be compared.", str(error)]
    elif key and key not in curves[0].evaluations[-1].scores:
        raise UsageError(f"--key: this run has no {key!r}.")
    names = run_names([curve.run for curve in curves])
    latest = comparison.lined[-1] if comparison else [curve.evaluations[-1] for curve in curves]
    paired = comparison if len(mixes) == 2 else None
    items = _Items(names, curves, latest)
    write_page(
        path,
        "run_report.html",
        title=" · ".join(mix.name for mix in mixes),
        legend=[(m.name, len(m.seeds), c) for m, c in zip(mixes, cycle(COLOURS), strict=False)],
        lines=lines,
        notes=[*_stops(names, curves), *(comparison.notes() if comparison else _notes(curves))],
        verdicts=verdicts,
        steps=step_table(paired) if paired and len(paired.lined) > 1 else None,
        charts=curve_charts(mixes, by, comparison.key if comparison else key),
        runs=[_run_section(name, curve) for name, curve in zip(names, curves, strict=True)],
        changed=[items.inspect(c.records[0]) for c in largest_changes(paired, _CHANGES)]
        if paired
        else [],
        samples=[items.inspect(r) for r in sample(list(items.records[0].values()), _SAMPLES)],
    )
    return lines


class _Items:
    def __init__(
        self, names: Sequence[str], curves: Sequence[Curve], latest: Sequence[Evaluation]
    ) -> None:
        self._names = [f"{name}, step {e.step}" for name, e in zip(names, latest, strict=True)]
        self._questions = read_questions(curves[0].run, latest[0])
        self.records = [
            {(record.task, record.row): record for record in curve.run.items(evaluation)}
            for curve, evaluation in zip(curves, latest, strict=True)
        ]

    def inspect(self, item: ItemRecord) -> Inspected:
        rows = []
        for name, records in zip(self._names, self.records, strict=True):
            record = records.get((item.task, item.row))
            if record and (record.prompt_hash, record.gold) == (item.prompt_hash, item.gold):
                bits, right = bits_per_byte(record), correct(record)
                outcome = {True: "right", False: record.failure or "wrong", None: ""}[right]
                output = shortened(record.output or "", _CHARACTERS)
                rows.append([name, output, outcome, "" if bits is None else f"{bits:.3f}"])
        return Inspected(
            f"{item.task}, row {item.row}",
            self._questions.of(item),
            shortened(item.gold or "", _CHARACTERS),
            Table(["run", "output", "", "bits per byte"], rows),
        )


def _run_section(name: str, curve: Curve) -> tuple[str, list[str], Table]:
    latest = curve.evaluations[-1]
    assert latest.method is not None
    lines = [f"{latest.method.describe()}. Fingerprint {latest.method.fingerprint}."]
    lines += [DISCLAIMER] if latest.method.ladder else []
    lines += [log_line(e, {}) for e in curve.run.evaluations() if e.status != "ok"]
    rows = [
        [key, number(key, score.value), *score_details(key, score)]
        for key, score in latest.scores.items()
        if score.value or not key.endswith(UNREADABLE)
    ]
    table = Table(["key", "score", "95% interval", "chance", "coverage"], rows)
    return f"{name}, step {latest.step}", lines, table


def _stops(names: Sequence[str], curves: Sequence[Curve]) -> Iterator[str]:
    for name, curve in zip(names, curves, strict=True):
        if stop := next((e.stop for e in curve.evaluations if e.stop), None):
            yield f"The stop rule of {name} fired. {stop.reason}"


def _notes(curves: Sequence[Curve]) -> Iterator[str]:
    methods = [curve.evaluations[-1].method for curve in curves]
    yield from dict.fromkeys(method.note for method in methods if method and method.note)
    for curve in curves:
        scored = sum(evaluation.status == "ok" for evaluation in curve.run.evaluations())
        if others := scored - len(curve.evaluations):
            yield f"{others} evaluations of {curve.run.path} had other prompts, and are not drawn."
