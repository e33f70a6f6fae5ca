"""One key of several evaluations, on the items that they all share, in a form that subtracts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.curves import ItemScores, Mix, parts_of
from aptbench_callback.stats.estimates import (
    Estimate,
    JackknifeTable,
    VarianceComponent,
    between_checkpoints,
    between_seeds,
    neighbours,
)
from aptbench_callback.store.results import Evaluation, ItemColumns, ItemId, ItemIndex
from aptbench_callback.suites.registry import key_info
from aptbench_callback.suites.scoring import Array, Key, jackknife

# Where no answer changed, the difference is still not known to be zero. Counting this many
# changed rows in each task gives about the "rule of three" then, and matters little otherwise.
_PRIOR_CHANGED_ROWS = 2

Keep = Callable[[str, ItemId], bool]  # given a task key and an item


def sizes_of(key: Key, columns: ItemColumns) -> dict[ItemId, float]:
    """The items that count for a task key, with what each adds to its denominator."""
    positions = columns.index.by_task.get(key.task)
    if not positions or key.metric not in columns.metrics:
        return {}
    where = list(positions.values())
    absent = np.isnan(columns.metrics[key.metric][where]).tolist()
    sizes = columns.metrics[key.per][where].tolist() if key.per else [1.0] * len(where)
    return {item: size for item, size, no in zip(positions, sizes, absent, strict=True) if not no}


class SharedTask:
    """The shared items of one task key, with each cluster's rows together."""

    def __init__(self, key: Key, sizes: dict[ItemId, float]) -> None:
        self.key = key
        self.sizes = dict(sorted(sizes.items(), key=lambda entry: entry[0].cluster))
        counts = {name: len(list(own)) for name, own in groupby(i.cluster for i in self.sizes)}
        self.clusters = list(counts)
        self._starts = np.cumsum([0, *counts.values()])[:-1]
        self.cluster_sizes = np.add.reduceat(list(self.sizes.values()), self._starts)
        self._positions: dict[ItemIndex, NDArray[np.intp]] = {}

    def amounts(self, evaluations: Sequence[ItemScores]) -> Array:
        """By evaluation, then by item."""
        amounts = np.empty((len(evaluations), len(self.sizes)))
        for row, scores in zip(amounts, evaluations, strict=True):
            columns = scores.columns
            try:
                if (where := self._positions.get(columns.index)) is None:
                    own = columns.index.by_task[self.key.task]
                    where = self._positions[columns.index] = np.array([own[i] for i in self.sizes])
                row[:] = columns.metrics[self.key.metric or ""][where]
            except KeyError:
                row[:] = np.nan
        if (lacking := np.isnan(amounts).any(axis=1)).any():
            scores = evaluations[int(lacking.argmax())]
            raise UsageError(
                f"{scores.run.path}: step {scores.evaluation.step} lacks items of {self.key.name} "
                "that the run's other steps have."
            )
        return amounts

    def jackknife(self, evaluations: Sequence[ItemScores]) -> tuple[Array, Array]:
        amounts = self.amounts(evaluations)
        if len(self.clusters) < len(self.sizes):
            amounts = np.add.reduceat(amounts, self._starts, axis=1)
        ratios, shifts = jackknife(amounts, self.cluster_sizes)
        if self.key.exponential:  # by the delta method
            ratios = np.exp(ratios)
            shifts = shifts * ratios
        # With one cluster nothing shows the spread, so all of a difference may be noise.
        return ratios, shifts if len(self.clusters) > 1 else ratios


class SharedItems:
    """The items behind a key, which is the plain mean of some task keys."""

    def __init__(
        self, evaluations: Sequence[ItemScores], parts: Sequence[str], keep: Keep | None = None
    ) -> None:
        examples = list({scores.layout: scores for scores in evaluations}.values())
        self.tasks: list[SharedTask] = []
        for part in parts:
            key = key_info(part, examples[0].evaluation.method)
            first, *others = (sizes_of(key, scores.columns) for scores in examples)
            for other in (other for other in others if other != first):
                first = {item: size for item, size in first.items() if other.get(item) == size}
            if sizes := {item: n for item, n in first.items() if keep is None or keep(part, item)}:
                self.tasks.append(SharedTask(key, sizes))
        self.parts = tuple(task.key.name for task in self.tasks)  # those that have shared items
        names = dict.fromkeys(name for task in self.tasks for name in task.clusters)
        self.clusters = {name: column for column, name in enumerate(names, start=1)}
        self._columns = [np.array([self.clusters[n] for n in task.clusters]) for task in self.tasks]
        # ROUGE reads the same rows as its task.
        self.rows = sum({task.key.task: len(task.sizes) for task in self.tasks}.values())
        self.least_variance = sum(
            _PRIOR_CHANGED_ROWS * (task.key.scale / len(self.tasks) / len(task.sizes)) ** 2
            for task in self.tasks
            if task.key.binary
        )

    @cached_property
    def item_df(self) -> float:
        weights = np.zeros(1 + len(self.clusters))
        for task, columns in zip(self.tasks, self._columns, strict=True):
            weights[columns] += task.cluster_sizes / task.cluster_sizes.sum() / len(self.tasks)
        return max(1.0, 1 / float(weights @ weights) - 1)

    def table(self, evaluations: Sequence[ItemScores]) -> JackknifeTable:
        table = np.zeros((len(evaluations), 1 + len(self.clusters)))
        for task, columns in zip(self.tasks, self._columns, strict=True):
            ratios, shifts = task.jackknife(evaluations)
            scale = task.key.scale / len(self.tasks)
            table[:, :1] += scale * ratios
            _add_columns(table, columns, scale * shifts)
        return JackknifeTable(table, self.parts, self.item_df, self.least_variance, self.rows)


def jackknife_table(
    evaluations: Sequence[ItemScores], parts: Sequence[str], keep: Keep | None = None
) -> JackknifeTable | None:
    """The plain mean of these task keys, a row for each evaluation. None if they share no item."""
    items = SharedItems(evaluations, parts, keep)
    return items.table(evaluations) if items.parts else None


class Panel:
    """Several mixes at the points that they share. It reads a point when it is first needed."""

    item_df: float
    least_variance: float
    merged: int

    def __init__(self, seeds: Sequence[int], steps: list[int]) -> None:
        self.seeds, self.steps = seeds, steps
        self._runs = [slice(*ends) for ends in pairwise(accumulate(seeds, initial=0))]
        self._rows: dict[int, Array] = {}

    def _compute(self, points: Sequence[int]) -> Array:
        raise NotImplementedError

    def load(self, points: Sequence[int]) -> list[Array]:
        """For each point, a jackknife row for every run."""
        if missing := [point for point in points if point not in self._rows]:
            self._rows.update(zip(missing, self._compute(missing), strict=True))
        return [self._rows[point] for point in points]

    def unload(self) -> None:
        self._rows.clear()

    def means(self, points: Sequence[int]) -> list[Array]:
        """For each mix, a row for each seed: its mean over these points."""
        rows = self.load(points)
        mean = rows[0] if len(rows) == 1 else np.mean(rows, axis=0)
        return [mean[runs] for runs in self._runs]

    def score(self, mix: int, points: Sequence[int]) -> float:
        total = sum(sum(rows[self._runs[mix], 0].tolist()) for rows in self.load(points))
        return float(total / len(points) / self.seeds[mix])

    def has_seeds(self, *mixes: int) -> bool:
        return all(self.seeds[mix] > 1 for mix in mixes)

    def seed_spread(self, points: Sequence[int]) -> float | None:
        """The standard deviation of one seed's score."""
        means = [seeds for seeds in self.means(points) if len(seeds) > 1]
        return between_seeds(means).variance ** 0.5 if means else None

    def gaps(self, a: int, b: int, points: Sequence[int] | None = None) -> JackknifeTable:
        """B minus A at each of these points, or at all. Of each mix's first seed."""
        first, second = self._runs[a].start, self._runs[b].start
        loaded = self.load(range(len(self.steps)) if points is None else points)
        table = np.array([rows[second] - rows[first] for rows in loaded])
        return JackknifeTable(table, item_df=self.item_df, least_variance=self.least_variance)

    def difference(self, a: int, b: int, points: Sequence[int]) -> Estimate:
        """B minus A, in the mean over these points."""
        means = self.means(points)
        row = means[b].mean(axis=0) - means[a].mean(axis=0)
        noise: VarianceComponent | None
        if self.has_seeds(a) or self.has_seeds(b):
            # Seeds differ by the noise of their checkpoints too, so this component holds both.
            pooled = between_seeds([seeds for seeds in means if len(seeds) > 1])
            noise = pooled.times(1 / self.seeds[a] + 1 / self.seeds[b])
        else:
            near = neighbours(self.steps, points[-1])
            steps = [self.steps[point] for point in near]
            found = between_checkpoints(self.gaps(a, b, near).table, steps, 0, self.merged)
            noise = found and found.times(1 / max(len(points), self.merged))
        variance = float(row[1:] @ row[1:]) + self.least_variance
        return Estimate(float(row[0]), variance, self.item_df, noise)


class KeyPanel(Panel):
    def __init__(
        self, key: Key, items: SharedItems, seeds: Sequence[int], lined: Sequence[list[ItemScores]]
    ) -> None:
        super().__init__(seeds, [point[0].evaluation.step for point in lined])
        self.key, self.items, self._lined = key, items, lined
        self.merged = max(scores.evaluation.merge_size(key.name) for scores in lined[-1])
        self.item_df, self.least_variance = items.item_df, items.least_variance

    def _compute(self, points: Sequence[int]) -> Array:
        table = self.items.table([scores for point in points for scores in self._lined[point]])
        return table.table.reshape(len(points), sum(self.seeds), -1)


class NetPanel(Panel):
    """The logarithm of a key's score over its control's. A gain of equal proportion cancels.

    A cluster that the two share is one column, so what they have in common cancels too.
    """

    def __init__(self, own: KeyPanel, control: KeyPanel) -> None:
        super().__init__(own.seeds, own.steps)
        self.own, self.control, self.merged = own, control, own.merged
        self.item_df = min(own.item_df, control.item_df)
        last = [len(own.steps) - 1]
        self.least_variance = sum(
            panel.least_variance / (panel.score(0, last) or 1) ** 2 for panel in (own, control)
        )
        names = own.items.clusters | control.items.clusters
        columns = {name: column for column, name in enumerate(names, start=1)}
        self._width = 1 + len(columns)
        self._columns = [np.array([columns[n] for n in p.items.clusters]) for p in (own, control)]

    def _compute(self, points: Sequence[int]) -> Array:
        table = np.zeros((len(points), sum(self.seeds), self._width))
        panels = zip((1, -1), (self.own, self.control), self._columns, strict=True)
        for sign, panel, columns in panels:
            rows = np.array(panel.load(points))
            values = np.where(rows[..., :1] > 0, rows[..., :1], np.nan)
            logs = sign * np.log(values)
            table[..., :1] += logs
            shifts = rows[..., 1:] * (sign / values) if len(columns) > 1 else logs
            _add_columns(table, columns, shifts)
        return table


def read_panels(
    mixes: Sequence[Mix],
    lined: Sequence[Sequence[Evaluation]],
    keys: Sequence[str],
    keep: Keep | None = None,
) -> dict[str, KeyPanel]:
    """Of those keys that have shared items.

    `lined` holds, for each point, an evaluation of every seed of every mix, in that order.
    """
    curves = [curve for mix in mixes for curve in mix.seeds]
    scores = [[c.item_scores(e) for c, e in zip(curves, point, strict=True)] for point in lined]
    examples = list({own.layout: own for point in scores for own in point}.values())
    seeds, method = [len(mix.seeds) for mix in mixes], lined[-1][0].method
    return {
        key: KeyPanel(key_info(key, method), items, seeds, scores)
        for key in keys
        if (items := SharedItems(examples, parts_of(key, lined[-1]), keep)).parts
    }


def _add_columns(table: Array, columns: NDArray[np.intp], values: Array) -> None:
    if (np.diff(columns) == 1).all():  # as is usual, and a slice is many times faster
        table[..., columns[0] : columns[-1] + 1] += values
    else:
        table[..., columns] += values
