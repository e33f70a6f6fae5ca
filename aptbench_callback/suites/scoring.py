"""From item records to scores, with 95% intervals that allow for rows that share a cluster."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from aptbench_callback.store.results import ItemRecord, Score

Array = NDArray[np.float64]

# A prior count of right answers, chosen by simulation on real cluster sizes: see test_scores.py.
_PRIOR_COUNT = 0.2
_HAVE_A_CHANCE_LEVEL = ("correct", "gold_prob", "rank_correct")


@dataclass(frozen=True)
class Key:
    """A score's name and meaning.

    With a `metric`, the score is `scale` times the sum of that metric over the records of `task`,
    divided by the sum of the metric `per`, or by the number of records. Without one, it is a mean
    of other keys (see `Score.parts`), or a figure that cannot be compared item by item.
    """

    name: str
    task: str = ""
    metric: str | None = None
    per: str | None = None  # must not depend on the model
    scale: float = 1
    bounds: tuple[float, float] = (-math.inf, math.inf)
    unit: str = ""
    digits: int = 3
    lower_is_better: bool = False
    binary: bool = False  # an item is right or wrong, or nearly so
    headline: bool = False  # in the dashboard's first section, and measured against the baseline
    featured: bool = False  # in the training log, the report's charts and `show`
    diagnostic: bool = False  # explains other scores, and is never compared
    stoppable: bool = True  # a stop rule may read it
    is_control: bool = False
    control: str | None = None  # the name of its matched control
    meaning: str = ""  # what a model with a good score is good at, such as "counting"
    exponential: bool = False  # the score is e to the power of the ratio, as a perplexity is

    @classmethod
    def accuracy(
        cls, name: str, task: str = "", metric: str | None = "correct", **more: Any
    ) -> "Key":
        key = cls(name, task, metric if task else None, None, 100, (0, 100), "%", 1, binary=True)
        return replace(key, **more)

    @classmethod
    def bits_per_byte(
        cls,
        name: str,
        task: str = "",
        metric: str = "gold_bits",
        per: str = "gold_bytes",
        **more: Any,
    ) -> "Key":
        key = cls(name, task, metric if task else None, per, 1, (0, math.inf), "bits per byte")
        return replace(key, lower_is_better=True, **more)

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    def format(self, value: float, extra_digits: int = 0, sign: str = "") -> str:
        style = "e" if abs(value) >= 1e7 else "f"  # an untrained model's perplexity
        return f"{value:{sign}.{self.digits + extra_digits}{style}}"


@dataclass(frozen=True)
class Sample:
    """A task's rows. Its score is the sum of `amounts` over the sum of `sizes`."""

    amounts: Sequence[float]
    sizes: Sequence[float]
    clusters: Sequence[str]

    @property
    def ratio(self) -> float:
        return math.fsum(self.amounts) / math.fsum(self.sizes)


def score_keys(
    keys: Iterable[Key], records: Sequence[ItemRecord], totals: Mapping[str, int] | None = None
) -> dict[str, Score]:
    """Each key that some record counts for. `totals` gives each task's rows, scored or not."""
    return score_means({key.name: [key] for key in keys}, records, totals)


def score_means(
    means: Mapping[str, Sequence[Key]],
    records: Sequence[ItemRecord],
    totals: Mapping[str, int] | None = None,
) -> dict[str, Score]:
    """For each name, the plain mean of those of its keys that some record counts for."""
    totals = totals or Counter(record.task for record in records)
    rows: defaultdict[tuple[str, str | None], list[ItemRecord]] = defaultdict(list)
    for record in records:
        for metric in record.metrics:
            rows[record.task, metric].append(record)
    scores = {}
    for name, keys in means.items():
        if found := {key: own for key in keys if (own := rows.get((key.task, key.metric)))}:
            scores[name] = score = _score(found, totals)
            if name != keys[0].name:
                score.parts = tuple(key.name for key in found)
                score.missing = tuple(key.name for key in keys if key not in found)
    return scores


def jackknife(amounts: Array, sizes: Array) -> tuple[Array, Array]:
    """The cluster jackknife of a ratio. The last axis is the clusters, each with its totals.

    Returns the ratio, and for each cluster a shift. The squares of the shifts sum to the ratio's
    variance. Both are linear in `amounts`, so their means and differences stay paired by cluster.
    """
    whole = sizes.sum()
    ratio = amounts.sum(axis=-1, keepdims=True) / whole
    weights = math.sqrt(1 - 1 / len(sizes)) / np.where(sizes < whole, whole - sizes, 1)
    return ratio, (amounts - ratio * sizes) * weights


def interval(samples: Sequence[Sample], key: Key) -> tuple[float, float] | None:
    """For the plain mean of the samples' ratios, before scaling. A cluster may span samples."""
    names = dict.fromkeys(name for sample in samples for name in sample.clusters)
    place = {name: index for index, name in enumerate(names)}
    shifts, weights = np.zeros((2, len(place)))
    as_rows = 0.0  # the variance of the mean, in rows' variances, if rows were independent
    for sample in samples:
        own, cluster = np.unique([place[name] for name in sample.clusters], return_inverse=True)
        if len(own) < 2 and not key.binary:
            return None  # nothing shows this task's spread
        amounts, sizes = (
            np.bincount(cluster, values).astype(float) for values in (sample.amounts, sample.sizes)
        )
        shifts[own] += jackknife(amounts, sizes)[1] / len(samples)
        weights[own] += sizes / sizes.sum() / len(samples)
        as_rows += float(np.square(np.array(sample.sizes) / sizes.sum() / len(samples)).sum())
    if len(place) < 2:
        return None
    value, variance = fmean(sample.ratio for sample in samples), float(shifts @ shifts)
    as_clusters = float(weights @ weights)  # the same, if each cluster were one row
    quantile = float(stdtrit(max(1, 1 / as_clusters - 1), 0.975))
    margin = quantile * math.sqrt(variance)
    if key.binary:
        # A few right answers cannot show how far a cluster's rows agree. With none, assume fully.
        dependence = _PRIOR_COUNT / (_PRIOR_COUNT + min(value, 1 - value) / as_rows)
        measured = variance / (value * (1 - value)) if 0 < value < 1 else 0
        effective_size = 1 / max(measured, as_rows + dependence * (as_clusters - as_rows))
        return _wilson(value, effective_size, quantile)
    if key.bounds[0] == 0 and value > 0:  # on the log scale, as bits are positive and skewed
        factor = math.exp(margin / value)
        return value / factor, value * factor
    return value - margin, value + margin


def _wilson(value: float, size: float, quantile: float) -> tuple[float, float]:
    shrinkage = quantile**2 / size
    centre = value + shrinkage / 2
    margin = math.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4)
    return (centre - margin) / (1 + shrinkage), (centre + margin) / (1 + shrinkage)


def _score(parts: Mapping[Key, Sequence[ItemRecord]], totals: Mapping[str, int]) -> Score:
    samples = [
        Sample(
            amounts=[row.metrics[key.metric or ""] for row in rows],
            sizes=[row.metrics[key.per] if key.per else 1 for row in rows],
            clusters=[row.cluster for row in rows],
        )
        for key, rows in parts.items()
    ]
    first = next(iter(parts))
    scale, (least, most), bounds = first.scale, first.bounds, interval(samples, first)
    # A guess gets no command or phrase right.
    chances = [
        fmean(row.metrics.get("chance", 0) for row in rows) * (key.metric in _HAVE_A_CHANCE_LEVEL)
        for key, rows in parts.items()
    ]
    scored = {key.task: len(rows) for key, rows in parts.items()}
    value = fmean(sample.ratio for sample in samples)
    if first.exponential:
        value = math.exp(value)
        in_range = bounds and bounds[1] < math.log(sys.float_info.max)
        bounds = (math.exp(bounds[0]), math.exp(bounds[1])) if bounds and in_range else None
    return Score(
        value=scale * value,
        low=float(max(scale * bounds[0], least)) if bounds else None,
        high=float(min(scale * bounds[1], most)) if bounds else None,
        scored=sum(scored.values()),
        total=sum(totals[task] for task in scored),
        row_share=fmean(len(rows) / totals[key.task] for key, rows in parts.items()),
        chance=scale * fmean(chances) if any(chances) else None,
    )
