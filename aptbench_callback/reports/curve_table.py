"""Reads one key's curve and the learning-rate schedule from a CSV file, such as W&B exports."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports.score_table import CsvTable, column_name, listed
from aptbench_callback.stats.forecast import FEWEST_POINTS, History, NoForecastError

# The most exact first. W&B's own step counts calls to `log`.
_STEPS = (
    *("train/global_step", "global_step", "trainer/global_step"),
    *("iteration", "iter", "step", "steps", "_step"),
)
_RESULT_STEP = "aptbench/step"  # a result is logged later than the step that it is about
# The plain names first, and then one with an optimizer or a parameter group after it.
_RATES = (r"(.*/)?learning_rate", r"(.*/)?lr", r"(.*/)?(learning_rate|lr)[_/].+")
_NO_RATE = re.compile(r"__|[_/](momentum|weight_decay|loss|min|max|peak|vs_samples)$")
_SAME_SCHEDULE_WITHIN = 0.02  # of the peak rate
LOSSES = re.compile(r"(bpb|bits_per_byte|loss|losses|perplexity|ppl|nll|entropy)(?![a-z])")
_DECAYED = 0.2  # of the peak rate
_CLEAR_OF_CHANCE = 0.03  # of an accuracy's range


def read_history(
    path: Path, key: str, step_column: str | None = None, rate_column: str | None = None
) -> History:
    table = _open(path, step_column)
    scored = _named(table, key, "--key")
    run, _, name = scored.rpartition(" - ")
    steps = _step_columns(table, step_column, run)
    _drop_footnotes(table, steps)
    rated = _named(table, rate_column, "--rate-column") if rate_column else _rate_column(table, run)
    own_step = next(iter(_find(table, _RESULT_STEP, run)), None)
    score_step = own_step if "aptbench" in name else None
    step = _step_column(table, steps, [rated] if score_step else [rated, scored])
    score_rows, rate_rows = _rows(table, scored, score_step or step), _rows(table, rated, step)
    if score_rows.empty:
        raise UsageError(f"{path} has no numbers under {scored}.")

    launch = _launches(table, [score_rows, rate_rows])
    reached = score_rows["step"].iloc[-1]
    scores, notes = _by_step(table, scored, score_rows, launch, reached)
    rates, rate_notes = _by_step(table, rated, rate_rows, launch, reached)
    for column in table.columns:
        later = column.startswith(f"{scored}@") and "__" not in column
        if later and _rows(table, column, own_step or step)["step"].max() > max(scores):
            raise NoForecastError(
                f"The series changed: after step {max(scores):,}, {key} goes on as {column}, "
                "under other prompts. Forecast that column."
            )
    if own_step and own_step != step:
        _require_training_steps(table, step, own_step)
    _refuse_nan_at_the_end(table, scored)
    _require_the_past(path, list(scores), rates)
    notes += rate_notes + _require_the_rest(path, list(scores), rates)
    values, schedule = list(scores.values()), list(rates.items())
    return History(key, list(scores), values, schedule, _ceiling(name, values), notes=notes)


def _open(path: Path, step_column: str | None) -> CsvTable:
    names = [column_name(step_column)] if step_column else _STEPS
    pattern = re.compile(f"(.* - |.*/)?({'|'.join(map(re.escape, names))})")
    return CsvTable(path, pattern.fullmatch, step_column or "step (or as --step-column says)")


def _step_columns(table: CsvTable, given: str | None, run: str) -> list[str]:
    if given:
        return [_named(table, given, "--step-column", run)]
    found = [column for name in _STEPS for column in _find(table, name, run)[:1]]
    if not found:
        raise _not_found(table, "--step-column", "no column of steps")
    return list(dict.fromkeys(found))


def _step_column(table: CsvTable, candidates: Sequence[str], columns: Sequence[str]) -> str:
    """The first, unless rows lack it and another counts alike, as litgpt's `step` and `iter` do."""
    lines = [line for column in columns for line in table.numbers(column).index]
    steps = {name: _whole_numbers(table, name) for name in candidates}
    whole = [name for name in candidates if steps[name][lines].notna().all()]
    first = next((n for n in candidates if n in whole or _RESULT_STEP not in n), candidates[0])
    return next((n for n in whole if (steps[n] - steps[first]).abs().max() <= 1), first)


def _rate_column(table: CsvTable, run: str) -> str:
    """Of several parameter groups with one schedule, the one with the most rows."""
    names = {column: column.rpartition(" - ")[2] for column in _of_run(table, run)}
    own = [column for column, name in names.items() if not _NO_RATE.search(name)]
    for pattern in _RATES:
        found = {n: table.numbers(n) for n in own if re.fullmatch(pattern, names[n])}
        if rates := {name: values for name, values in found.items() if values.any()}:
            break
    else:
        raise _not_found(table, "--rate-column", "no learning_rate column that holds a rate")
    chosen = max(rates, key=lambda name: len(rates[name]))
    for name, values in rates.items():
        first, second = rates[chosen].align(values, join="inner")
        apart = (first / first.max() - second / second.max()).abs().max()
        if not apart <= _SAME_SCHEDULE_WITHIN:
            raise _not_found(table, "--rate-column", f"two schedules, {chosen} and {name}")
    return chosen


def _named(table: CsvTable, name: str, flag: str, run: str = "") -> str:
    found = _find(table, column_name(name), run)
    if len(found) > 1:
        raise UsageError(f"{flag}: {name!r} could be {' or '.join(found)}. Give the whole name.")
    if not found:
        raise _not_found(table, flag, f"no column {name!r}")
    return found[0]


def _not_found(table: CsvTable, flag: str, problem: str) -> UsageError:
    return UsageError(
        f"{table.path} has {problem}. Give {flag} one of its columns: {listed(table.columns)}."
    )


def _find(table: CsvTable, name: str, run: str = "") -> list[str]:
    for prefix in ("", ".* - ", "(.* - )?(aptbench|aptbench_tasks|train|eval)/", ".*/"):
        if found := [c for c in _of_run(table, run) if re.fullmatch(prefix + re.escape(name), c)]:
            return found
    return []


def _of_run(table: CsvTable, run: str) -> list[str]:
    """W&B names a column `RUN - SECTION/NAME`. Those of other runs than `run` do not count."""
    return [c for c in table.cells if not run or c.rpartition(" - ")[0] in ("", run)]


def _drop_footnotes(table: CsvTable, step_columns: list[str]) -> None:
    """Rows such as a total, which have words for a step."""
    labels = table.cells[step_columns].replace("(?i)^(nan|na|n/a)$", "", regex=True).sum(axis=1)
    table.cells = table.cells[~labels.astype(str).str.fullmatch(r"\D+")]


def _whole_numbers(table: CsvTable, column: str) -> pd.Series:
    """By line, and NaN where a cell is none. 1.000 could be 1 or 1,000."""
    cells = table.cells[column]
    is_grouped = cells.str.fullmatch("\\d{1,3}(?:[, \u00a0\u202f'’]\\d{3})+")
    cells = cells.where(~is_grouped, cells.str.replace(r"\D", "", regex=True))
    cells = cells.where(~cells.str.fullmatch(r"[1-9]\d{0,2}\.000")).str.replace(",", ".")
    steps = pd.to_numeric(cells, errors="coerce").astype(float)
    return steps.where(steps.between(0, 1e18) & (steps == steps.round()))


def _rows(table: CsvTable, column: str, step_column: str) -> pd.DataFrame:
    """The step and the value, for each line with a number in this column."""
    values = table.numbers(column)
    steps = _whole_numbers(table, step_column)[values.index]
    if steps.isna().any():
        line = steps.isna().idxmax()
        raise UsageError(
            f"{table.where(line)}: {column} needs a whole number under {step_column}, such as "
            f"1000, and not {table.cells[step_column][line]!r}. --step-column names another column."
        )
    return pd.DataFrame({"step": steps.astype(int), "value": values})


def _launches(table: CsvTable, logged: Sequence[pd.DataFrame]) -> pd.Series:
    """By line, a number that grows each time that the step goes back."""
    goes_back = [line for rows in logged for line in rows.index[rows["step"].diff() < 0]]
    return pd.Series(table.cells.index.isin(goes_back).cumsum(), table.cells.index)


def _by_step(
    table: CsvTable, column: str, rows: pd.DataFrame, launch: pd.Series, reached: int
) -> tuple[dict[int, float], list[str]]:
    """With a note if rows were left out. The order of rows matters only if a step has two values.

    That must be a resume: the step went back, but not to the start, and each step that was rolled
    back is logged again, as far as the run has `reached`.
    """
    steps, notes = rows["step"], []
    differs = rows["value"] != rows.groupby("step")["value"].transform("first")
    if differs.any():
        is_kept = ~(steps[::-1].cummin().shift()[::-1] <= steps)
        lost = steps[~is_kept]
        in_one_launch = rows.groupby([steps, launch[rows.index]])["value"].nunique().max() > 1
        logged_again = lost.isin(steps[is_kept]) | (lost > reached)
        if in_one_launch or not is_kept.iloc[0] or not logged_again.all():
            line = differs.idxmax()
            raise UsageError(
                f"{table.where(line)}: step {steps[line]:,} has another {column} above. Keep the "
                "rows of one run. If it was resumed, delete the rows that were rolled back."
            )
        rows = rows[is_kept]
        notes.append(
            f"The run was resumed, so {len(lost):,} rolled-back values of {column} are left out. "
            f"The first is of step {lost.iloc[0]:,}, in line {lost.index[0]}."
        )
    return dict(sorted(zip(rows["step"], rows["value"], strict=True))), notes


def _require_training_steps(table: CsvTable, step: str, own_step: str) -> None:
    logged, scored = _whole_numbers(table, step), _whole_numbers(table, own_step)
    if (logged < scored).any():
        line = (logged < scored).idxmax()
        raise UsageError(
            f"{table.where(line)}: {step} is {logged[line]:.0f} where {own_step} is "
            f"{scored[line]:.0f}, so it counts log calls and not training steps. Export "
            "train/global_step too."
        )


def _refuse_nan_at_the_end(table: CsvTable, column: str) -> None:
    """Where a missing score is an empty cell, NaN is a score: that of a run that has diverged."""
    cells = table.cells[column].str.lower()
    filled = cells[cells != ""]
    last = filled[filled.index > filled[filled != "nan"].index[-1]]
    if len(filled) < len(cells) and len(last):
        raise NoForecastError(
            f"{table.where(last.index[0])}: {column} is NaN from here on, so the run may have "
            "diverged. Leave a cell empty where there is no score."
        )


def _require_the_past(path: Path, steps: list[int], rates: dict[int, float]) -> None:
    if len(steps) >= FEWEST_POINTS and min(rates, default=math.inf) > steps[-FEWEST_POINTS]:
        raise NoForecastError(
            f"{path} has no learning rate up to step {steps[-FEWEST_POINTS]:,}. A forecast needs "
            "the rates so far, as well as those still to come."
        )


def _require_the_rest(path: Path, steps: list[int], rates: dict[int, float]) -> list[str]:
    """An export of a running job ends a little past its last score. If in doubt, gives a note."""
    end, add = max(rates, default=0), "Add rows with only a step and a learning rate"
    if end <= steps[-1]:
        raise NoForecastError(
            f"{path} ends with its last score, at step {steps[-1]:,}. {add}, up to the end of "
            "the schedule. If the run has ended, there is nothing to forecast."
        )
    peak, two_intervals = max(rates.values()), steps[-1] - steps[-3:][0]
    if end - steps[-1] > two_intervals or rates[end] <= 0:
        return []
    if rates[end] > _DECAYED * peak:
        raise NoForecastError(
            f"{path} ends at step {end:,}, just after its last score and with the learning rate "
            f"still at {rates[end] / peak:.0%} of its peak. {add}, up to the end of the schedule."
        )
    return [
        f"The file ends at step {end:,}, just after its last score, and that is taken as the end "
        f"of the schedule. If the run is longer, {add.lower()}."
    ]


def _ceiling(column: str, values: list[float]) -> int | None:
    """None for a loss. Our own accuracies are percentages, however low."""
    if LOSSES.search(column) and min(values) >= 0:
        return None
    losses = "A loss has bpb, loss, nll or ppl in its name."
    if min(values) < 0 or max(values) > 100:
        raise NoForecastError(f"{column} is neither a loss nor an accuracy. {losses}")
    ceiling = 1 if max(values) <= 1 and "aptbench" not in column else 100
    # The file gives no chance level, so the first score stands in for it.
    if len(values) >= FEWEST_POINTS and values[-1] - values[0] < _CLEAR_OF_CHANCE * ceiling:
        raise NoForecastError(
            f"{column} is read as an accuracy. It went from {values[0]:.4g} to {values[-1]:.4g}, "
            f"so it may still be at chance, and can take off at any time. {losses}"
        )
    return ceiling
