"""Means of task scores, with 95% intervals that allow for rows that share a cluster."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtrit

# In right answers. Chosen by simulation, on the real cluster sizes: see test_scores.py.
_DOUBT = 0.2


@dataclass(frozen=True)
class Sample:
    """A task's rows. Its score is the sum of `amounts` over the sum of `sizes`."""

    amounts: Sequence[float]
    sizes: Sequence[float]
    clusters: Sequence[str]

    @property
    def ratio(self) -> float:
        return math.fsum(self.amounts) / math.fsum(self.sizes)

    def by_cluster(self) -> dict[str, tuple[float, float]]:
        totals: dict[str, tuple[float, float]] = {}
        for amount, size, cluster in zip(self.amounts, self.sizes, self.clusters, strict=True):
            amounts, sizes = totals.get(cluster, (0, 0))
            totals[cluster] = amounts + amount, sizes + size
        return totals


def mean(samples: Sequence[Sample]) -> float:
    return fmean(sample.ratio for sample in samples)


def interval(samples: Sequence[Sample], *, proportion: bool) -> tuple[float, float] | None:
    """For the plain mean of the samples' scores. A cluster may span samples."""
    shifts: defaultdict[str, float] = defaultdict(float)  # of the mean, by leaving a cluster out
    weights: defaultdict[str, float] = defaultdict(float)
    as_rows = 0.0  # the variance of the mean, in rows' variances, if rows were independent
    for sample in samples:
        clusters, whole, ratio = sample.by_cluster(), math.fsum(sample.sizes), sample.ratio
        if len(clusters) < 2 and not proportion:
            return None  # nothing shows this task's spread
        jackknife = math.sqrt(1 - 1 / len(clusters)) / len(samples)
        for cluster, (amount, size) in clusters.items():
            shifts[cluster] += jackknife * (amount - ratio * size) / (whole - size or 1)
            weights[cluster] += size / whole / len(samples)
        as_rows += math.fsum((size / whole / len(samples)) ** 2 for size in sample.sizes)
    if len(shifts) < 2:
        return None
    value = mean(samples)
    variance = math.fsum(shift**2 for shift in shifts.values())
    as_clusters = math.fsum(weight**2 for weight in weights.values())  # if each were one row
    quantile = float(stdtrit(max(1, 1 / as_clusters - 1), 0.975))
    if not proportion:
        factor = math.exp(quantile * math.sqrt(variance) / value) if value else 1.0
        return value / factor, value * factor  # on the log scale, as bits are positive and skewed
    # A few right answers cannot show how far a cluster's rows agree. With none, assume fully.
    dependence = _DOUBT / (_DOUBT + min(value, 1 - value) / as_rows)
    measured = variance / (value * (1 - value)) if 0 < value < 1 else 0
    effective_size = 1 / max(measured, as_rows + dependence * (as_clusters - as_rows))
    return _wilson(value, effective_size, quantile)


def _wilson(value: float, size: float, quantile: float) -> tuple[float, float]:
    pull = quantile**2 / size
    centre = value + pull / 2
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))
