"""Scores and item records as tidy tables, for pandas and for spreadsheets."""

import csv
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from aptbench_callback.base.errors import UsageError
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
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+"
# What a spreadsheet would run, or read as a number, a date, a truth value or an error.
_NOT_TEXT = re.compile(
    r"(?i)\s*+[=+\-@'＝＋－＠]|[\t\r]|\s*+(?:true|false|#[\w/]+[!?]|#n/a"
    rf"|(?:[($€£.]*+|{_MONTH}[\s./-]*+)\d(?:[\d\s.,:/%e+)-]|[ap]m|{_MONTH})*+)\s*+\Z"
)


class Results:
    """Two pandas tables: `scores` has a row for each step and key, and `items` for each answer."""

    def __init__(self, evaluations: Sequence[tuple[str, RunFolder, Evaluation]]) -> None:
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
        return table.drop_duplicates(["run", "step", "key"], keep="last", ignore_index=True)

    @cached_property
    def items(self) -> pd.DataFrame:
        """Read on first use, since a long run has millions."""
        tables = [
            _item_table(name, run, e) for name, run, e in self._evaluations if run.has_items(e)
        ]
        if not tables:
            return pd.DataFrame(columns=list(_ITEMS)).astype(_ITEMS)
        return pd.concat(tables, ignore_index=True)

    def read_now(self) -> Self:
        """For a run folder that is about to go."""
        _ = self.scores, self.items
        return self


def load_results(*runs: str | os.PathLike[str]) -> Results:
    """Reads run folders. Steps that were rolled back, skipped or failed have no rows."""
    if not runs:
        raise UsageError("load_results needs at least one run folder.")
    folders = {os.fspath(run): RunFolder.open(Path(run).expanduser()) for run in runs}
    return Results([(name, run, e) for name, run in folders.items() for e in run.evaluations()])


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would not keep as text gets a `'` in front."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.match(cell) else cell

    texts = {name: table[name].map(as_text) for name in table.select_dtypes("string")}
    safe = table.assign(**texts).rename(columns=as_text)  # a user's task names its metrics
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _item_table(name: str, run: RunFolder, evaluation: Evaluation) -> pd.DataFrame:
    about = {"run": name, "step": evaluation.step, "tokens": evaluation.tokens}
    records = run.items(evaluation)
    rows = [
        about | {"series": evaluation.series} | vars(record) | {"skips": _skips(record)}
        for record in records
    ]
    metrics = pd.DataFrame([record.metrics for record in records], dtype="float64")
    table = pd.DataFrame(rows, columns=list(_ITEMS)).astype(_ITEMS)
    return table.join(metrics.rename(columns={name: f"{name}_metric" for name in _ITEMS}))


def _skips(record: ItemRecord) -> str | None:
    return "; ".join(f"{metric}: {reason}" for metric, reason in record.skips.items()) or None
