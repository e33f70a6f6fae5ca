"""How well one score predicts another, over models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from aptbench_callback.reports.models import Scores

FEWEST_MODELS = 3


@dataclass(frozen=True)
class Coefficient:
    value: float
    low: float  # the 95% interval, which with three models is everything
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Correlation:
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
    spearman = float(np.corrcoef(rankdata(values, axis=1))[0, 1])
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
