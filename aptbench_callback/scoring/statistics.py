"""Means of task scores, with 95% intervals that allow for rows that share a cluster."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtrit


@dataclass(frozen=True)
class Sample:
    """A task's rows. Its score is the sum of `amounts` over the sum of `sizes`."""

    amounts: Sequence[float]
    sizes: Sequence[float]
    clusters: Sequence[str]

    @property
    def ratio(self) -> float:
        return math.fsum(self.amounts) / math.fsum(self.sizes)


def mean(samples: Sequence[Sample]) -> float:
    return fmean(sample.ratio for sample in samples)


def interval(samples: Sequence[Sample], *, proportion: bool) -> tuple[float, float] | None:
    """For the plain mean of the samples' scores. A cluster may span samples."""
    # Each task's own mean is estimated, so a task with one cluster shows nothing of its spread.
    if not proportion and any(len(set(sample.clusters)) < 2 for sample in samples):
        return None
    residuals: defaultdict[str, float] = defaultdict(float)
    cluster_weights: defaultdict[str, float] = defaultdict(float)
    squared_weights = 0.0
    for sample in samples:
        ratio, scale = sample.ratio, len(samples) * math.fsum(sample.sizes)
        count = len(set(sample.clusters))
        correction = math.sqrt(count / max(count - 1, 1))
        for amount, size, cluster in zip(
            sample.amounts, sample.sizes, sample.clusters, strict=True
        ):
            residuals[cluster] += correction * (amount - ratio * size) / scale
            cluster_weights[cluster] += size / scale
            squared_weights += (size / scale) ** 2
    if len(residuals) < 2:
        return None
    value = mean(samples)
    variance = math.fsum(residual**2 for residual in residuals.values())
    quantile = float(stdtrit(len(residuals) - 1, 0.975))
    if not proportion:
        factor = math.exp(quantile * math.sqrt(variance) / value) if value else 1.0
        return value / factor, value * factor  # on the log scale, as bits are positive and skewed
    if variance < 1e-15:
        # With no spread to measure the dependence by, take each cluster as one row.
        effective_size = 1 / math.fsum(weight**2 for weight in cluster_weights.values())
    else:
        effective_size = min(value * (1 - value) / variance, 1 / squared_weights)
    return _wilson(value, effective_size, quantile)


def _wilson(value: float, size: float, quantile: float) -> tuple[float, float]:
    pull = quantile**2 / size
    centre = value + pull / 2
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))
