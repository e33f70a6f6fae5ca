"""Reads one key's curve and the learning-rate schedule from a CSV file, such as W&B exports."""

import math
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports.score_table import CsvTable, column_name
from aptbench_callback.stats.forecast import FEWEST_POINTS, History, NoForecastError

# The most exact first. W&B's own step counts calls to `log`.
_STEPS = (
    *("train/global_step", "global_step", "trainer/global_step"),
    *("iteration", "iter", "step", "steps", "_step"),
)
_RESULT_STEP = "aptbench/step"  # a result is logged later than the step that it is about
# The later ones are OLMo's, OLMo-core's and Lightning's.
_RATES = ("learning_rate", "lr", "learning_rate_group0", "lr_(group_0)", "lr_adamw", "lr_adam")
_LOSSES = re.compile(r"(bpb|bits_per_byte|loss|losses|perplexity|ppl|nll|entropy)(?![a-z])")
_DECAYED = 0.2  # of the peak rate
_CLEAR_OF_CHANCE = 0.03  # of an accuracy's range


def read_history(path: Path, key: str) -> History:
    table = CsvTable(path, (*_STEPS, _RESULT_STEP), "step")
    scored = _score_column(table, key)
    run, _, name = scored.rpartition(" - ")
    rated = next(iter(_find_each(table, _RATES, run)), None)
    if not rated:
        raise NoForecastError(f"{path} has no learning_rate column, so the schedule is not known.")
    own_step = next(iter(_find(table, _RESULT_STEP, run)), None)
    step, *others = _find_each(table, (*_STEPS, _RESULT_STEP), run)
    if step == own_step and any(row.get(rated) and not row.get(step) for _, row in table.rows()):
        step = next((other for other in others if other != step), step)
    scores = _by_step(table, scored, own_step if own_step and "aptbench" in name else step)
    rates = _by_step(table, rated, step)
    if not scores:
        raise UsageError(f"{path} has no numbers under {scored}.")
    for column in table.columns:
        later = column.startswith(f"{scored}@") and "__" not in column
        if later and max(_by_step(table, column, own_step or step), default=0) > max(scores):
            raise NoForecastError(
                f"The series changed: after step {max(scores):,}, {key} goes on as {column}, "
                "under other prompts. Forecast that column."
            )
    if own_step and own_step != step:
        _require_training_steps(table, step, own_step)
    _refuse_nan_at_the_end(table, scored)
    _require_the_past(path, list(scores), rates)
    notes = _require_the_rest(path, list(scores), rates)
    values, schedule = list(scores.values()), list(rates.items())
    return History(key, list(scores), values, schedule, _ceiling(name, values), notes=notes)


def _require_training_steps(table: CsvTable, step: str, own_step: str) -> None:
    for where, row in table.rows():
        logged, scored = (row.get(c, "").strip().removesuffix(".0") for c in (step, own_step))
        if logged.isdecimal() and scored.isdecimal() and int(logged) < int(scored):
            raise UsageError(
                f"{where}: {step} is {logged} where {own_step} is {scored}, so it counts log "
                "calls and not training steps. Export train/global_step too."
            )


def _refuse_nan_at_the_end(table: CsvTable, column: str) -> None:
    """Where a missing score is an empty cell, NaN is a score: that of a run that has diverged."""
    cells = [(where, row.get(column, "").strip().lower()) for where, row in table.rows()]
    filled = [(where, cell) for where, cell in cells if cell]
    last = list(dropwhile(lambda entry: entry[1] != "nan", filled))
    if len(filled) < len(cells) and {cell for _, cell in last} == {"nan"}:
        raise NoForecastError(
            f"{last[0][0]}: {column} is NaN from here on, so the run may have diverged. Leave a "
            "cell empty where there is no score."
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
    if _LOSSES.search(column) and min(values) >= 0:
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


def _score_column(table: CsvTable, key: str) -> str:
    found = _find(table, column_name(key))
    if len(found) > 1:
        raise UsageError(f"--key: {key!r} could be {' or '.join(found)}. Give the whole name.")
    if not found:
        known = ", ".join([name for name in table.columns if name and "__" not in name][:40])
        raise UsageError(f"--key: {table.path} has no column {key!r}. It has {known}.")
    return found[0]


def _find(table: CsvTable, name: str, run: str = "") -> list[str]:
    """W&B names a column `RUN - SECTION/NAME`. Those of other runs than `run` do not count."""
    own = [c for c in table.columns if not run or c.rpartition(" - ")[0] in ("", run)]
    for prefix in ("", ".* - ", "(.* - )?(aptbench|aptbench_tasks|train|eval)/", ".*/"):
        if found := [c for c in own if re.fullmatch(prefix + re.escape(name), c)]:
            return found
    return []


def _find_each(table: CsvTable, names: Sequence[str], run: str) -> list[str]:
    return [found[0] for name in names if (found := _find(table, name, run))]


def _by_step(table: CsvTable, column: str, step_column: str) -> dict[int, float]:
    found: dict[int, float] = {}
    for where, row in table.rows():
        label = row.get(step_column, "").strip()
        if label and not any(character.isdigit() for character in label):
            continue  # a total or a footnote
        if (value := table.number(where, row, column)) is None:
            continue
        if re.fullmatch(r"\d{1,3}([,\s'’]\d{3})+", label):
            row[step_column] = re.sub(r"\D", "", label)
        step = table.number(where, row, step_column)
        if step is None or not 0 <= step < 1e18 or step != int(step):
            raise UsageError(f"{where}: {column} needs a whole number under {step_column}.")
        if found.setdefault(int(step), value) != value:
            raise UsageError(
                f"{where}: step {step:,.0f} has another {column} above. Keep the rows of one run."
            )
    return dict(sorted(found.items()))
