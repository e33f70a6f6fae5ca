"""The items on which two mixes differ most."""

from dataclasses import dataclass
from statistics import fmean

from aptbench_callback.stats.compare import Comparison
from aptbench_callback.stats.readings import ItemId, item_id
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.aggregates import by_key, scale_of


@dataclass(frozen=True)
class Change:
    a: float  # the item's score, in the mean over seeds
    b: float
    pull: float  # its part of the key's difference
    records: tuple[ItemRecord, ItemRecord]  # of each mix's first seed


def largest_changes(comparison: Comparison, count: int) -> list[Change]:
    """On the primary key, at the last common point."""
    parts = comparison.panels[comparison.key].readings.parts
    curves = [curve for mix in comparison.mixes for curve in mix.seeds]
    runs = [by_key(c.run.items(e)) for c, e in zip(curves, comparison.lined[-1], strict=True)]
    split, changes = len(comparison.mixes[0].seeds), []
    for part in parts:
        metric = runs[0][part][0]
        found = [{item_id(row, metric): row for row in run[part][1]} for run in runs]
        shared: list[ItemId] = [item for item in found[0] if all(item in own for own in found)]
        whole = sum(item.size for item in shared) * len(parts)
        for item in shared:
            amounts = [scale_of(metric) * own[item].metrics[metric] for own in found]
            a, b = fmean(amounts[:split]), fmean(amounts[split:])
            records = found[0][item], found[split][item]
            changes.append(Change(a / item.size, b / item.size, (b - a) / whole, records))
    return sorted((c for c in changes if c.pull), key=lambda change: -abs(change.pull))[:count]
