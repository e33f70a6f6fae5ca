"""How well a mean or a difference of scores is known."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from aptbench_callback.suites.scoring import Array

ERROR_RATE = 0.05
# Noise changes over a run, so only this many neighbouring evaluations measure it.
NOISE_SPAN = 16
# With fewer degrees of freedom, noise is too poorly known to say anything of a run as a whole.
_LEAST_DF = 3
_MOST_CORRELATION = 0.8
_POWER = 0.8


@dataclass(frozen=True, eq=False)
class JackknifeTable:
    """A row of `table` is one evaluation's score, and then each cluster's jackknife shift.

    Both are linear, so means and differences of rows are paired by item.
    """

    table: Array
    parts: tuple[str, ...] = ()  # the task keys that have shared items
    item_df: float = 1.0
    least_variance: float = 0.0
    rows: int = 0


@dataclass(frozen=True)
class VarianceComponent:
    """How a score would vary over other checkpoints, or other seeds, on the same items."""

    variance: float
    from_items: float  # the part that items vary by each on their own
    df: float

    def times(self, factor: float) -> "VarianceComponent":
        return VarianceComponent(self.variance * factor, self.from_items * factor, self.df)


@dataclass(frozen=True)
class Estimate:
    value: float
    item_variance: float
    item_df: float
    noise: VarianceComponent | None

    @classmethod
    def of(cls, row: Array, table: JackknifeTable, noise: VarianceComponent | None) -> "Estimate":
        variance = float(row[1:] @ row[1:]) + table.least_variance
        return cls(float(row[0]), variance, table.item_df, noise)

    @property
    def knows_noise(self) -> bool:
        return self.noise is not None and self.noise.df >= _LEAST_DF

    def as_far_as_known(self) -> "Estimate":
        """Takes poorly measured noise at face value: it is then about these checkpoints only."""
        if self.noise is None or self.knows_noise:
            return self
        return replace(self, noise=replace(self.noise, df=self.item_df))

    def margin(self, tail: float) -> float:
        """The distance that the truth lies beyond, on one side, with at most this probability.

        Each source has its own t quantile (Banerjee's bound), which holds with three seeds too.
        """
        per_item = float(stdtrit(self.item_df, tail)) ** 2
        squared = per_item * self.item_variance
        if noise := self.noise:
            beyond_noise = max(0.0, self.item_variance - noise.from_items)
            from_noise = float(stdtrit(noise.df, tail)) ** 2 * noise.variance
            squared = max(squared, from_noise + per_item * beyond_noise)
        return math.sqrt(squared)

    def detectable(self, tail: float) -> float:
        """The smallest true value that is told from zero four times in five."""
        return self.margin(tail) + self.margin(1 - _POWER)


def neighbours(steps: Sequence[int], around: int) -> range:
    """The indexes after step 0 that are nearest to `around`, and so measure the noise there."""
    start = max(bisect_right(steps, 0), min(around - NOISE_SPAN // 2, len(steps) - NOISE_SPAN))
    return range(start, min(start + NOISE_SPAN, len(steps)))


def between_checkpoints(
    rows: Array, steps: Sequence[int], around: int, merged: int = 1
) -> VarianceComponent | None:
    """The variance of one checkpoint about a smooth curve, near the index `around`.

    A curve that fits badly makes it larger, which errs towards no verdict. Where each row is of
    a mean of `merged` checkpoints, two neighbours differ by two checkpoints' noise over `merged`.
    """
    near = list(neighbours(steps, around))
    if len(near) < 3:
        return None
    times = np.array([steps[index] for index in near]) / steps[near[0]]
    terms = [np.ones_like(times), np.log(times), *([times] if len(near) > 5 else [])]
    basis, _ = np.linalg.qr(np.stack(terms, axis=1))
    residuals = rows[near] - basis @ (basis.T @ rows[near])
    if merged > 1:
        return _component(np.diff(residuals, axis=0), len(near) - len(terms)).times(merged**2 / 2)
    noise = _component(residuals, len(near) - len(terms))
    return replace(noise, variance=noise.variance * _ar1_inflation(residuals[:, 0], len(terms)))


def _ar1_inflation(residuals: Array, fitted: int) -> float:
    """How much less an average helps where one checkpoint's noise carries over to the next."""
    if not (total := float(residuals @ residuals)):
        return 1.0
    # Each fitted term takes about 1/n off the correlation that residuals show.
    correlation = float(residuals[1:] @ residuals[:-1]) / total + fitted / len(residuals)
    correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
    return (1 + correlation) / (1 - correlation)


def between_seeds(mixes: Sequence[Array]) -> VarianceComponent:
    """The variance of one run about its mix, pooled over the mixes. Each has a row a seed."""
    residuals = np.concatenate([seeds - seeds.mean(axis=0) for seeds in mixes])
    return _component(residuals, len(residuals) - len(mixes))


def _component(residuals: Array, df: int) -> VarianceComponent:
    of_scores, flat = float(residuals[:, 0] @ residuals[:, 0]), residuals.ravel()
    return VarianceComponent(of_scores / df, max(0.0, float(flat @ flat) - of_scores) / df, df)
