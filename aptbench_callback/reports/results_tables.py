"""Scores, item records and verdicts as tidy tables, for pandas, spreadsheets and JSON."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports.verdicts import about
from aptbench_callback.stats.compare import Comparison, Verdict, largest_changes
from aptbench_callback.stats.curves import find_runs, open_mixes
from aptbench_callback.store.questions import read_questions
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import key_info, suite_of

# Each column's type is fixed, so that it does not depend on which values a run happens to lack.
_ABOUT = {"run": "string", "step": "int64", "tokens": "Int64"}
_SCORES = _ABOUT | {
    "key": "string",
    **dict.fromkeys(("value", "low", "high", "chance"), "float64"),
    **dict.fromkeys(("scored", "total"), "int64"),
    "lower_is_better": "bool",
    "fingerprint": "string",
}
_COUNTS = {"row": "int64", "prompt_tokens": "Int64", "shots": "Int64"}
_FIELDS = [name for name in ItemRecord.model_fields if name != "metrics"]
_ITEMS = _ABOUT | {name: _COUNTS.get(name, "string") for name in ("series", *_FIELDS)}
_Named = tuple[str, RunFolder, Evaluation]  # with the name of its run
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+"
# What a spreadsheet would run, or read as a number, a date, a truth value or an error.
_NOT_TEXT = re.compile(
    r"(?i)\s*+[=+\-@'＝＋－＠]|[\t\r]|\s*+(?:true|false|#[\w/]+[!?]|#n/a"
    rf"|(?:[($€£.]*+|{_MONTH}[\s./-]*+)\d(?:[\d\s.,:/%e+)-]|[ap]m|{_MONTH})*+)\s*+\Z"
)


class Results:
    """Two pandas tables: `scores` has a row for each step and key, and `items` for each answer."""

    def __init__(self, evaluations: Sequence[_Named], mixes: dict[str, str] | None = None) -> None:
        self._mixes = mixes  # by run, where any was named with NAME=GLOB
        self._evaluations = [entry for entry in evaluations if entry[2].status == "ok"]

    def __repr__(self) -> str:
        return f"Results, with .scores and .items:\n{self.scores}"

    @cached_property
    def scores(self) -> pd.DataFrame:
        rows = [
            (
                *(name, evaluation.step, evaluation.tokens, evaluation.curve_name(key)),
                *(score.value, score.low, score.high, score.chance, score.scored, score.total),
                key_info(key, method).lower_is_better,
                method.suites.get(suite_of(key, method).name, method.fingerprint),
            )
            for name, _, evaluation in self._evaluations
            if (method := evaluation.method)
            for key, score in evaluation.scores.items()
        ]
        table = pd.DataFrame(rows, columns=list(_SCORES)).astype(_SCORES)
        # A step that got another task later has its first ones in two results.
        table = table.drop_duplicates(["run", "step", "key"], keep="last", ignore_index=True)
        return self._with_mixes(table)

    @cached_property
    def items(self) -> pd.DataFrame:
        """Read on first use, since a long run has millions."""
        tables = [
            _item_table(name, run, e) for name, run, e in self._evaluations if run.has_items(e)
        ]
        if not tables:
            tables = [pd.DataFrame(columns=list(_ITEMS)).astype(_ITEMS).assign(question="")]
        return self._with_mixes(pd.concat(tables, ignore_index=True).astype({"question": "string"}))

    def _with_mixes(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(mix=table["run"].replace(self._mixes)) if self._mixes else table

    def read_now(self) -> Self:
        """For a run folder that is about to go."""
        _ = self.scores, self.items
        return self


def load_results(*runs: str | os.PathLike[str]) -> Results:
    """Reads run folders, or NAME=GLOB. Steps that were rolled back or not scored have no rows."""
    if not runs:
        raise UsageError("load_results needs at least one run folder.")
    folders: dict[str, RunFolder] = {}
    mixes: dict[str, str] = {}
    for given in (os.fspath(run) for run in runs):
        mix, found = find_runs(given)
        if twice := [run.path for run in found if mix and str(run.path) in mixes]:
            raise UsageError(f"{twice[0]} is named twice. A run belongs to one mix.")
        folders |= {str(run.path) if mix else given: run for run in found}
        mixes |= {str(run.path): mix for run in found if mix}
    return Results([(n, run, e) for n, run in folders.items() for e in run.evaluations()], mixes)


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would not keep as text gets a `'` in front."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.match(cell) else cell

    texts = {name: table[name].map(as_text) for name in table.select_dtypes("string")}
    safe = table.assign(**texts).rename(columns=as_text)  # a user's task names its metrics
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _item_table(name: str, run: RunFolder, evaluation: Evaluation) -> pd.DataFrame:
    where = {"run": name, "step": evaluation.step, "tokens": evaluation.tokens}
    where["series"] = evaluation.series
    records = run.items(evaluation)
    rows = [where | vars(record) | {"skips": _skips(record)} for record in records]
    metrics = pd.DataFrame([record.metrics for record in records], dtype="float64")
    table = pd.DataFrame(rows, columns=list(_ITEMS)).astype(_ITEMS)
    table = table.join(metrics.rename(columns={n: f"{n}_metric" for n in (*_ITEMS, "question")}))
    questions = read_questions(run, evaluation)
    return table.assign(question=[questions.of(record) or None for record in records])


def _skips(record: ItemRecord) -> str | None:
    return "; ".join(f"{metric}: {reason}" for metric, reason in record.skips.items()) or None


def compare(
    *runs: str | os.PathLike[str],
    key: str | None = None,
    by: str = "step",
    last: int = 3,
    net_of: str | None = None,
    exclude: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """The lines of `aptbench compare --json`, a row each."""
    if by not in ("step", "tokens", "final") or last < 1:
        raise UsageError("by must be step, tokens or final, and last must be 1 or more.")
    mixes, file = open_mixes([os.fspath(run) for run in runs]), Path(exclude) if exclude else None
    comparison = Comparison(mixes, by=by, key=key, last=last, net_of=net_of, exclude=file)
    return pd.DataFrame(comparison_lines(comparison, usual_changes(comparison)))


def usual_changes(comparison: Comparison) -> int:
    """Whoever names two steps wants to know what changed between them."""
    return 10 if comparison.is_of_steps and len(comparison.mixes) == 2 else 0


def comparison_lines(comparison: Comparison, changes: int) -> Iterator[dict[str, Any]]:
    notes, steps = comparison.notes(), comparison.recent_steps
    if len(comparison.mixes) > 2:
        for rank, standing in enumerate(comparison.ranking(), start=1):
            line = {"rank": rank, "name": standing.mix.name, "seeds": len(standing.mix.seeds)}
            line |= {"key": comparison.key, "steps": steps, "score": standing.score}
            line |= {"ties": standing.names("unclear"), "better_than": standing.names("b")}
            against = {other.name: _verdict_json(verdict) for other, verdict in standing.against}
            line["leaks"] = _leaks_json(comparison)
            yield line | {"about": about([standing]), "against": against, "notes": notes}
        return
    recent = {
        verdict.key: _verdict_json(verdict) | {"steps": steps} for verdict in comparison.recent()
    }
    for point, verdicts in zip(comparison.lined, comparison.by_point(), strict=True):
        for verdict in verdicts:
            line = {"step": point[0].step, "tokens": point[0].tokens, **_verdict_json(verdict)}
            line["names"] = [mix.name for mix in comparison.mixes]
            if point is comparison.lined[-1]:
                line["recent"] = recent[verdict.key]
                if verdict.key == comparison.key:
                    line |= {"notes": notes, "changes": _changes(comparison, changes)}
                    line["leaks"] = _leaks_json(comparison)
            yield line


def _leaks_json(comparison: Comparison) -> dict[str, Any]:
    gap = comparison.gap_on_leaked(0, 1) if len(comparison.mixes) == 2 else None
    counts = {"left_out": len(comparison.leaked), "unchecked_runs": comparison.unchecked_runs()}
    return counts | {"difference": gap}


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {name: value for name, value in asdict(verdict).items() if name != "net" or value}


def _changes(comparison: Comparison, count: int) -> list[dict[str, Any]]:
    return [
        {
            **change.records[0].model_dump(include={"task", "row", "gold"}),
            "title": change.title,
            "question": change.question,
            "a": change.a,
            "b": change.b,
            "prediction_a": change.records[0].prediction,
            "prediction_b": change.records[1].prediction,
        }
        for change in (largest_changes(comparison, count) if count else [])
    ]
