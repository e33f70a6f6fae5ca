"""What `aptbench mix` learns from: each run's weights and scores, from folders or a CSV file."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.reports.curve_table import LOSSES
from aptbench_callback.reports.score_table import SUMS, CsvTable, column_name, listed
from aptbench_callback.stats.compare import Comparison
from aptbench_callback.stats.curves import open_mixes
from aptbench_callback.stats.forecast import last_step_of
from aptbench_callback.suites.registry import key_info

_SOURCE = "mix/"


class MixTable(NamedTuple):
    """Both tables have a row for each run, under its name."""

    weights: pd.DataFrame
    scores: pd.DataFrame  # a column for each key that was asked for
    signs: list[int]  # for each, 1 where more is better
    notes: list[str]


def read_runs(inputs: Sequence[str], keys: Sequence[str]) -> MixTable:
    """A key may be a glob, which stands for the mean of those that it matches."""
    if any(Path(given).is_file() or given.endswith(".csv") for given in inputs):
        if len(inputs) > 1:
            raise UsageError("Give run folders, or one CSV file.")
        file, weights = read_weights(Path(inputs[0]))
        names = [name for name in file.cells if not name.startswith(_SOURCE)]
        matched = [_matching(key, names) for key in keys]
        scores = {name: file.numbers(name, weights.index) for own in matched for name in own}
        lower = {
            name: bool(LOSSES.search(name)) or key_info(name).lower_is_better for name in scores
        }
        table, notes = pd.DataFrame(scores, weights.index), list[str]()
        table.index = weights.index = [f"line {line}" for line in weights.index]
    else:
        comparison, weights, notes = _finished_runs(inputs)
        panels = comparison.panels
        matched = [_matching(key, list(panels)) for key in keys]
        lower = {name: panels[name].key.lower_is_better for own in matched for name in own}
        scores = {n: [panels[n].score(run, [0]) for run in range(len(weights))] for n in lower}
        table = pd.DataFrame(scores, weights.index)
    for key, own in zip(keys, matched, strict=True):
        if len({lower[name] for name in own}) > 1:
            raise UsageError(f"{key} matches both losses and accuracies: {listed(own)}.")
        if len(own) > 1:
            logger.info(f"{key} is the mean of {listed(own)}.")
    if lacking := list(table.index[table.isna().any(axis=1)]):
        notes.append(f"Left out, as they lack a score: {listed(lacking)}.")
    means = pd.concat([table.dropna()[own].mean(axis=1) for own in matched], axis=1, keys=keys)
    signs = [-1 if lower[own[0]] else 1 for own in matched]
    return MixTable(weights.drop(lacking), means, signs, notes)


def read_weights(path: Path) -> tuple[CsvTable, pd.DataFrame]:
    """By line. An empty cell is a weight of zero."""
    file = CsvTable(path, lambda name: name.startswith(_SOURCE), f"{_SOURCE}NAME")
    columns = [name for name in file.cells if name.startswith(_SOURCE)]
    has_weight = file.cells[columns].map(lambda cell: bool(re.fullmatch(r"[\d.,% ]+", cell)))
    is_run = has_weight.any(axis=1) | (file.cells != "").sum(axis=1).gt(1)  # unlike a footnote
    is_sum = file.cells.iloc[:, 0].str.lower().str.rstrip(".:").isin(SUMS)
    lines = file.cells.index[is_run & ~is_sum]
    by_source = {file.headings[n][len(_SOURCE) :]: file.numbers(n, lines) for n in columns}
    weights = pd.DataFrame(by_source, lines).fillna(0)
    if (wrong := (weights < 0).any(axis=1) | (weights.sum(axis=1) == 0)).any():
        raise UsageError(
            f"{file.where(wrong.idxmax())}: weights must not be negative, nor all zero."
        )
    sums = weights.sum(axis=1)
    if (odd := abs(sums - sums.median()) > 0.02 * sums.median()).any():
        logger.warning(
            f"{file.where(odd.idxmax())}: the weights sum to {sums[odd].iloc[0]:g}, and in a "
            f"typical row to {sums.median():g}. Each row is scaled to sum to 1."
        )
    return file, weights.div(sums, axis=0)


def _finished_runs(inputs: Sequence[str]) -> tuple[Comparison, pd.DataFrame, list[str]]:
    """Each at its last evaluation, on the items that all share and that leaked into none."""
    runs, weights, notes = [], {}, []
    for mix in open_mixes(inputs, seeds_apart=True):
        [curve] = mix.seeds
        stated = [a.settings["mix"] for a in curve.run.attempts() if a.settings.get("mix")]
        training, end = curve.run.last_training(), last_step_of(curve.run)
        running = training and not end and not curve.run.progress(training.number).ended
        if not stated or any(own != stated[0] for own in stated):
            count = "several" if stated else "no"
            notes.append(f"{mix.name} is left out: it has {count} mix settings.")
        elif not curve.is_one_step and (running or curve.evaluations[-1].step < (end or 0)):
            notes.append(f"{mix.name} is left out: it has not finished.")
        else:
            runs.append(mix)
            weights[mix.name] = pd.Series(stated[0]) / sum(stated[0].values())
    if len(runs) < 2:
        raise UsageError(" ".join(["Too few runs: it takes 12, or twice the sources.", *notes]))
    comparison = Comparison(runs, by="final", key=None, last=1)
    notes += [note for note in comparison.notes() if not note.startswith("Evaluations of")]
    if comparison.leaked:
        notes.append(f"{len(comparison.leaked):,} leaked items are left out, for all runs alike.")
    if unchecked := comparison.unchecked_runs():
        notes.append(f"{unchecked} of the {len(runs)} runs were not checked for leaks.")
    return comparison, pd.DataFrame(weights).T.fillna(0), notes


def _matching(key: str, names: list[str]) -> list[str]:
    found = [name for name in names if fnmatchcase(column_name(name), column_name(key))]
    if not found:
        raise UsageError(f"No key matches {key!r}. These runs have {listed(names)}.")
    return found
