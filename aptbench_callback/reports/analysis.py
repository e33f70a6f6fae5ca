"""The paper's analyses: APTBench against a downstream score, against size, and among its models."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports.charts import COLOURS, Bar, Bars, Points, Range
from aptbench_callback.reports.models import SIZE, Models, Scores, paper_scores
from aptbench_callback.reports.page import write_page
from aptbench_callback.reports.score_table import column_name
from aptbench_callback.suites.base import BPB
from aptbench_callback.trackers.console import Table

FEWEST_MODELS = 3
PLACED_KEYS = ("swe", "swe_short", "dr", "dr_short")
YOURS = " (yours)"


class Coefficient(Range):
    """With its 95% interval, which with three models is everything."""

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Correlation(NamedTuple):
    pearson: Coefficient
    spearman: Coefficient
    n: int


def pairs(scores: Scores, x: str, y: str) -> dict[str, tuple[float, float]]:
    return {name: (own[x], own[y]) for name, own in scores.items() if x in own and y in own}


def correlate(points: Sequence[tuple[float, float]]) -> Correlation | None:
    """None with too few models, or where all have the same score."""
    values = np.array(points).T
    if len(points) < FEWEST_MODELS or not np.ptp(values, axis=1).all():
        return None
    pearson = float(np.corrcoef(values)[0, 1])
    spearman = float(np.corrcoef(pd.DataFrame(points).rank().T)[0, 1])
    count = len(points)
    # Ranks in perfect order have no interval of their own, so they get that of one swap.
    one_swap = 1 - 12 / (count**3 - count)
    rho = max(-one_swap, min(spearman, one_swap))
    low, high = _fisher(rho, count, inflation=1 + rho**2 / 2)  # Bonett and Wright's variance
    return Correlation(
        Coefficient(pearson, *_fisher(pearson, count, inflation=1)),
        Coefficient(spearman, min(low, spearman), max(high, spearman)),
        count,
    )


def _fisher(value: float, count: int, inflation: float) -> tuple[float, float]:
    if count <= FEWEST_MODELS:
        return -1.0, 1.0
    if abs(value) >= 1:
        return value, value
    centre, reach = math.atanh(value), float(ndtri(0.975)) * math.sqrt(inflation / (count - 3))
    return math.tanh(centre - reach), math.tanh(centre + reach)


class Finding(NamedTuple):
    key: str
    is_ours: bool
    downstream: Correlation | None
    size: Correlation | None  # with the logarithm of the parameter count


class Analysis:
    def __init__(self, models: Models, against: str | None) -> None:
        self.models, self.against = models, against and _column(models, against)
        everything = [
            self._find(key) for key in (*models.ours, *models.others) if key != self.against
        ]
        placed = PLACED_KEYS if models.official and not against else ()
        self.findings = [
            f for f in everything if (f.downstream if against else f.size or f.key in placed)
        ]
        self.notes = list(models.notes)
        self.notes += [f"A column is left out. {fault}" for fault in models.faults.values()]
        if against and not self.findings:
            raise UsageError(
                f"A correlation takes {FEWEST_MODELS} models that have {self.against} and differ "
                f"in another score. {' '.join(self.notes)}".strip()
            )
        if not (self.findings or models.official):
            raise UsageError(
                "Give --against COLUMN and a table of downstream scores, or a table with "
                f"{SIZE}, or a run that is comparable with the paper (--config paper)."
            )
        if against and (dropped := [f.key for f in everything if not f.downstream]):
            self.notes.append(f"Too few models, or no spread among them: {', '.join(dropped)}.")
        if len({f.downstream.n for f in self.findings if f.downstream}) > 1:
            self.notes.append("Where n differs, correlations are over different models.")
        if any(BPB in finding.key for finding in self.findings):
            self.notes.append("Less is better in bits per byte, so a negative r is the good sign.")
        if against:
            self.notes.append(
                "Intervals are 95%, each on its own, and treat the models as independent. Where "
                "two overlap widely, these models do not show which score predicts better."
            )
        self.placed: Scores = {}
        if models.official:
            own = {name + YOURS: models.scores[name] for name in models.official}
            self.placed = dict(sorted((paper_scores() | own).items(), key=lambda m: -m[1]["swe"]))

    def correlation_table(self) -> Table:
        headings = ["key"] + ["n", f"Pearson with {self.against}", "Spearman"] * bool(self.against)
        sized = any(finding.size for finding in self.findings)
        headings += ["n", "Pearson with log size"] * sized
        rows = []
        for key, is_ours, found, size in (f for f in self.findings if f.downstream or f.size):
            row: list[object] = [key if is_ours else f"{key} (other)"]
            row += [found.n, found.pearson, found.spearman] if found else []
            row += [size.n, size.pearson] if size else ["", ""] * sized
            rows.append([*map(str, row)])
        return Table(headings, rows)

    def places(self, key: str) -> dict[str, int]:
        official = self.models.official if key in PLACED_KEYS else []
        return {model: self._place(model + YOURS, key) for model in official}

    def _place(self, name: str, key: str) -> int:
        return 1 + sum(scores[key] > self.placed[name][key] for scores in self.placed.values())

    def placement_table(self) -> Table:
        rows = [
            [name, *(f"{scores[key]:.2f} (#{self._place(name, key)})" for key in PLACED_KEYS)]
            for name, scores in self.placed.items()
        ]
        return Table(["among the paper's models", *PLACED_KEYS], rows)

    def _find(self, key: str) -> Finding:
        scores = self.models.scores
        sizes = [(math.log(x), y) for x, y in pairs(scores, SIZE, key).values() if x > 0]
        points = list(pairs(scores, key, self.against).values()) if self.against else []
        return Finding(key, key in self.models.ours, correlate(points), correlate(sizes))


def _column(models: Models, against: str) -> str:
    name = column_name(against)
    if name in models.faults:
        raise UsageError(models.faults[name])
    if not any(name in scores for scores in models.scores.values()):
        known = f"The tables have {', '.join(models.others)}." if models.others else ""
        advice = known or "Give a CSV file too, with that column and one named model."
        raise UsageError(f"--against: no model has {against!r}. {advice} {' '.join(models.notes)}")
    return name


def write_analysis(path: Path, analysis: Analysis) -> None:
    scores, against = analysis.models.scores, analysis.against or ""
    bars, downstream, sizes = [], [], []
    for key, is_ours, found, size in analysis.findings:
        if found:
            text, colour = f"{found.pearson.value:.2f}", COLOURS[not is_ours]
            bars.append(Bar(key, found.pearson, text, colour))
            downstream.append(_scatter(scores, key, against, f"{key}: r = {found.pearson}"))
        if size:
            sizes.append(_scatter(scores, SIZE, key, f"{key}: r = {size.pearson}"))
    forest = [Bars("Pearson's r, with 95% intervals", bars)] if bars else []
    sections: list[tuple[str, list[Table], Sequence[object]]] = [
        ("Correlations", [analysis.correlation_table()] if bars or sizes else [], forest),
        (f"Against {against}", [], downstream),
        ("Against size, in billions of parameters", [], sizes),
    ]
    if analysis.placed:
        chart = _scatter(analysis.placed, "swe", "dr", "Scores from arXiv:2510.24397, and yours")
        sections.append(("Among the paper's models", [analysis.placement_table()], [chart]))
    write_page(path, "analysis.html", title="analysis", lines=analysis.notes, sections=sections)


def _scatter(scores: Scores, x: str, y: str, title: str) -> Points:
    points = [(n, *at, COLOURS[n.endswith(YOURS)]) for n, at in pairs(scores, x, y).items()]
    return Points(title, (x, y), points, "log" if x == SIZE else "linear")
