"""How well a mean or a difference of readings is known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from aptbench_callback.stats.readings import Array, JackknifeTable

ERROR_RATE = 0.05
# Noise changes over a run, so only this many neighbouring evaluations measure it.
NOISE_SPAN = 16
# With fewer degrees of freedom, noise is too poorly known to say anything of a run as a whole.
_LEAST_DF = 3
_MOST_CORRELATION = 0.8
_POWER = 0.8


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
    scatter: VarianceComponent | None

    @classmethod
    def of(
        cls, row: Array, readings: JackknifeTable, scatter: VarianceComponent | None
    ) -> "Estimate":
        variance = float(row[1:] @ row[1:]) + readings.least_variance
        return cls(float(row[0]), variance, readings.item_df, scatter)

    @property
    def knows_scatter(self) -> bool:
        return self.scatter is not None and self.scatter.df >= _LEAST_DF

    def as_far_as_known(self) -> "Estimate":
        """Takes poorly measured scatter at face value: it is then about these checkpoints only."""
        if self.scatter is None or self.knows_scatter:
            return self
        return replace(self, scatter=replace(self.scatter, df=self.item_df))

    def margin(self, tail: float) -> float:
        """The distance that the truth lies beyond, on one side, with at most this probability.

        Each source has its own t quantile (Banerjee's bound), which holds with three seeds too.
        """
        per_item = float(stdtrit(self.item_df, tail)) ** 2
        squared = per_item * self.item_variance
        if scatter := self.scatter:
            beyond_scatter = max(0.0, self.item_variance - scatter.from_items)
            scattered = float(stdtrit(scatter.df, tail)) ** 2 * scatter.variance
            squared = max(squared, scattered + per_item * beyond_scatter)
        return math.sqrt(squared)

    def detectable(self, tail: float) -> float:
        """The smallest true value that is told from zero four times in five."""
        return self.margin(tail) + self.margin(1 - _POWER)


def between_checkpoints(rows: Array, steps: Sequence[int], around: int) -> VarianceComponent | None:
    """The scatter of one checkpoint about a smooth curve, near the index `around`.

    A curve that fits badly makes it larger, which errs towards no verdict.
    """
    trained = [index for index, step in enumerate(steps) if step > 0]
    near = sorted(sorted(trained, key=lambda index: abs(index - around))[:NOISE_SPAN])
    if len(near) < 3:
        return None
    times = np.array([steps[index] for index in near]) / steps[near[0]]
    terms = [np.ones_like(times), np.log(times), *([times] if len(near) > 5 else [])]
    basis, _ = np.linalg.qr(np.stack(terms, axis=1))
    residuals = rows[near] - basis @ (basis.T @ rows[near])
    scatter = _scatter(residuals, len(near) - len(terms))
    return replace(scatter, variance=scatter.variance * _ar1_inflation(residuals[:, 0], len(terms)))


def _ar1_inflation(residuals: Array, fitted: int) -> float:
    """How much less an average helps where one checkpoint's noise carries over to the next."""
    if not (total := float(residuals @ residuals)):
        return 1.0
    # Each fitted term takes about 1/n off the correlation that residuals show.
    correlation = float(residuals[1:] @ residuals[:-1]) / total + fitted / len(residuals)
    correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
    return (1 + correlation) / (1 - correlation)


def between_seeds(mixes: Sequence[Array]) -> VarianceComponent:
    """The scatter of one run about its mix, pooled over the mixes. Each has a row a seed."""
    residuals = np.concatenate([seeds - seeds.mean(axis=0) for seeds in mixes])
    return _scatter(residuals, len(residuals) - len(mixes))


def _scatter(residuals: Array, df: int) -> VarianceComponent:
    squares = (residuals**2).sum(axis=0) / df
    return VarianceComponent(float(squares[0]), float(squares[1:].sum()), df)
