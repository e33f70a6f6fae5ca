"""One key of several evaluations, on the items that they share, in a form that subtracts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.aggregates import by_key, row_size, scale_of

Array = NDArray[np.float64]

# Where no answer changed, the difference is still not known to be zero. Counting this many
# changed rows in each task gives about the "rule of three" then, and matters little otherwise.
_DOUBTFUL_ROWS = 2
_SMOOTH_METRICS = ("gold_bits", "gold_prob")


class ItemId(NamedTuple):
    """Equal in two runs only if they asked the same thing."""

    cluster: str
    row: int
    prompt_hash: str | None
    gold: str | None
    size: float


@dataclass(frozen=True, eq=False)
class Column:
    metric: str
    items: tuple[ItemId, ...]
    amounts: Array


ItemScores = dict[str, Column]  # an evaluation's items, by task key


@dataclass(frozen=True, eq=False)
class JackknifeTable:
    """A row of `table` is a score, then how far each cluster pulls it, as in a jackknife.

    Both are linear, so means and differences of rows are paired by item.
    """

    table: Array
    parts: tuple[str, ...] = ()  # the task keys that have shared items
    item_df: float = 1.0
    least_variance: float = 0.0
    rows: int = 0


def to_sheet(records: Sequence[ItemRecord]) -> ItemScores:
    return {
        key: Column(
            metric,
            _one_copy(tuple(item_id(row, metric) for row in rows)),
            np.array([row.metrics[metric] for row in rows]),
        )
        for key, (metric, rows) in by_key(records).items()
    }


def item_id(record: ItemRecord, metric: str) -> ItemId:
    size = row_size(record, metric)
    return ItemId(record.cluster, record.row, record.prompt_hash, record.gold, size)


def read(
    sheets: Sequence[ItemScores],
    parts: Sequence[str],
    keep: Callable[[str, ItemId], bool] = lambda part, item: True,
) -> JackknifeTable | None:
    """The plain mean of these task keys, a row for each sheet. None if they share no item."""
    tasks = {}
    for part in parts:
        if all(part in sheet for sheet in sheets):
            columns = [sheet[part] for sheet in sheets]
            if items := [item for item in _shared_items(columns) if keep(part, item)]:
                tasks[part] = columns, items
    if not tasks:
        return None
    clusters = dict.fromkeys(item.cluster for _, items in tasks.values() for item in items)
    place = {cluster: index for index, cluster in enumerate(clusters, start=1)}
    table, weights, least = np.zeros((len(sheets), 1 + len(place))), np.zeros(1 + len(place)), 0.0
    for columns, items in tasks.values():
        own, starts = np.unique([place[item.cluster] for item in items], return_index=True)
        order = np.argsort(starts)
        own, starts = own[order], starts[order]
        sizes = np.add.reduceat([item.size for item in items], starts)
        amounts = np.add.reduceat(_amounts(columns, items), starts, axis=1)
        scale, whole = scale_of(columns[0].metric) / len(tasks), sizes.sum()
        ratios = amounts.sum(axis=1, keepdims=True) / whole
        table[:, :1] += scale * ratios
        if len(own) == 1:  # nothing shows this task's spread, so all of a difference may be noise
            table[:, own] += scale * ratios
        else:
            pulls = (amounts - ratios * sizes) / (whole - sizes)
            table[:, own] += scale * np.sqrt(1 - 1 / len(own)) * pulls
        weights[own] += sizes / whole / len(tasks)
        if columns[0].metric not in _SMOOTH_METRICS:
            least += _DOUBTFUL_ROWS * (scale / len(items)) ** 2
    # ROUGE reads the same rows as its task.
    rows = sum({key.partition(":")[0]: len(items) for key, (_, items) in tasks.items()}.values())
    return JackknifeTable(
        table, tuple(tasks), max(1.0, 1 / float(weights @ weights) - 1), least, rows
    )


@lru_cache(maxsize=256)
def _one_copy(items: tuple[ItemId, ...]) -> tuple[ItemId, ...]:
    """Every evaluation of a run has the same items. One object saves memory and comparisons."""
    return items


def _shared_items(columns: Sequence[Column]) -> list[ItemId]:
    """With each cluster's rows together."""
    first, *others = {id(column.items): column.items for column in columns}.values()
    return sorted(set(first).intersection(*others))


def _amounts(columns: Sequence[Column], items: Sequence[ItemId]) -> Array:
    indices = {}
    for identity, own in {id(column.items): column.items for column in columns}.items():
        position = {item: index for index, item in enumerate(own)}
        indices[identity] = np.array([position[item] for item in items])
    return np.stack([column.amounts[indices[id(column.items)]] for column in columns])
