"""Several mixes at the points that they share, and the difference between any two of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from aptbench_callback.stats.curves import parts_of
from aptbench_callback.stats.estimates import Estimate, between_checkpoints, between_seeds
from aptbench_callback.stats.mixes import Mix
from aptbench_callback.stats.readings import Array, JackknifeTable, read
from aptbench_callback.store.results import Evaluation


@dataclass(frozen=True)
class KeyPanel:
    readings: JackknifeTable
    steps: list[int]
    mixes: list[Array]  # each by seed, then by point

    def score(self, mix: int, points: Sequence[int]) -> float:
        return float(self.mixes[mix][:, points, 0].mean())

    def has_seeds(self, *mixes: int) -> bool:
        return all(len(self.mixes[mix]) > 1 for mix in mixes)

    def seed_spread(self, points: Sequence[int]) -> float | None:
        """The standard deviation of one seed's score."""
        means = [mix[:, points].mean(axis=1) for mix in self.mixes if len(mix) > 1]
        return between_seeds(means).variance ** 0.5 if means else None

    def difference(self, a: int, b: int, points: Sequence[int]) -> Estimate:
        """B minus A, in the mean over these points."""
        means = [mix[:, points].mean(axis=1) for mix in self.mixes]
        row = means[b].mean(axis=0) - means[a].mean(axis=0)
        if self.has_seeds(a) or self.has_seeds(b):
            # Seeds differ by the noise of their checkpoints too, so this scatter holds both.
            scatter = between_seeds([seeds for seeds in means if len(seeds) > 1])
            return Estimate.of(
                row, self.readings, scatter.times(1 / len(means[a]) + 1 / len(means[b]))
            )
        gaps = self.mixes[b].mean(axis=0) - self.mixes[a].mean(axis=0)
        noise = between_checkpoints(gaps, self.steps, around=points[-1])
        return Estimate.of(row, self.readings, noise and noise.times(1 / len(points)))


def read_panel(
    mixes: Sequence[Mix], lined: Sequence[Sequence[Evaluation]], key: str
) -> KeyPanel | None:
    """`lined` holds, for each point, an evaluation of every seed of every mix, in that order."""
    curves = [curve for mix in mixes for curve in mix.seeds]
    sheets = [curve.sheet(point[index]) for index, curve in enumerate(curves) for point in lined]
    if (readings := read(sheets, parts_of(key, lined[-1]))) is None:
        return None
    table = readings.table.reshape(len(curves), len(lined), -1)
    bounds = pairwise(accumulate((len(mix.seeds) for mix in mixes), initial=0))
    steps = [point[0].step for point in lined]
    return KeyPanel(readings, steps, [table[start:stop] for start, stop in bounds])
