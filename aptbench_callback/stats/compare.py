"""Verdicts between runs or mixes. All those of one comparison share one error rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.caveats import caveats, why_no_items, why_no_points
from aptbench_callback.stats.curves import Axis, line_up, require_tokens
from aptbench_callback.stats.estimates import ERROR_RATE, NOISE_SPAN
from aptbench_callback.stats.mixes import Mix
from aptbench_callback.stats.panel import read_panel
from aptbench_callback.suites.keys import BPB, UNREADABLE, better_sign

_PRIMARY_KEYS = ("overall" + BPB, "overall", "ladder" + BPB)
# Of the error rate, by whether the key is the primary one. Tests of one kind divide their share.
_SHARES = {
    ("recent", True): 0.5,
    ("recent", False): 0.15,
    ("final", True): 0.15,
    ("final", False): 0.1,
    ("earlier", True): 0.05,
    ("earlier", False): 0.05,
}


class IncomparableError(UsageError):
    pass


@dataclass(frozen=True)
class Verdict:
    key: str
    a: float
    b: float
    difference: float
    low: float
    high: float
    detectable: float
    verdict: Literal["a", "b", "unclear"]
    about: Literal["mixes", "runs", "checkpoints"]  # what the evidence allows it to speak of
    rows: int
    tasks: int
    possible_tasks: int


@dataclass(frozen=True)
class Standing:
    mix: Mix
    score: float
    against: list[tuple[Mix, Verdict]]  # each other mix, as A

    def names(self, verdict: str) -> list[str]:
        return [other.name for other, outcome in self.against if outcome.verdict == verdict]


class Comparison:
    def __init__(self, mixes: Sequence[Mix], *, by: Axis, key: str | None, last: int) -> None:
        self.mixes, self._by = mixes, by
        curves = [curve for mix in mixes for curve in mix.seeds]
        require_tokens(curves, by)
        self.lined = line_up(curves, by)
        if not self.lined:
            raise IncomparableError(why_no_points(curves, by))
        self._shared_points = len(self.lined)
        if len(mixes) > 2:
            self.lined = self.lined[-max(last, NOISE_SPAN) :]
        trained = [index for index, point in enumerate(self.lined) if point[0].step] or [0]
        self.recent_points = trained[-last:]
        keys = dict.fromkeys(name for evaluation in self.lined[-1] for name in evaluation.scores)
        self.panels = {
            name: panel
            for name in keys
            if not name.endswith(UNREADABLE) and (panel := read_panel(mixes, self.lined, name))
        }
        if not self.panels:
            raise IncomparableError(why_no_items(curves))
        self.key = self._primary(key)
        self._refuse_copies()

    @property
    def recent_steps(self) -> list[int]:
        return [self.lined[point][0].step for point in self.recent_points]

    def notes(self) -> list[str]:
        return caveats(self.mixes, self.lined, self._shared_points, self.panels, self._by)

    def recent(self) -> list[Verdict]:
        """Of two mixes: each key, over the last few points."""
        return self._judge_keys(self.recent_points)

    def by_point(self) -> list[list[Verdict]]:
        """Of two mixes: each key, at each point."""
        return [self._judge_keys([point]) for point in range(len(self.lined))]

    def ranking(self) -> list[Standing]:
        """The best first, on the primary key."""
        count, points = len(self.mixes), self.recent_points
        rate = ERROR_RATE / (count * (count - 1) / 2)
        scores = [self.panels[self.key].score(mix, points) for mix in range(count)]
        order = sorted(range(count), key=lambda mix: -better_sign(self.key) * scores[mix])
        return [
            Standing(
                self.mixes[b],
                scores[b],
                [
                    (self.mixes[a], self._judge(self.key, a, b, points, rate))
                    for a in order
                    if a != b
                ],
            )
            for b in order
        ]

    def _judge_keys(self, points: list[int]) -> list[Verdict]:
        return [self._judge(key, 0, 1, points, self._rate(key, points)) for key in self.panels]

    def _rate(self, key: str, points: list[int]) -> float:
        counts = self._test_counts
        kind = self._kind(self.panels[key].readings.parts, points)
        return ERROR_RATE * _SHARES[kind] / sum(_SHARES[made] for made in counts) / counts[kind]

    @cached_property
    def _test_counts(self) -> Counter[tuple[str, bool]]:
        """Keys that are means of the same tasks are one test."""
        tests = {panel.readings.parts for panel in self.panels.values()}
        spans = {tuple(self.recent_points), *((point,) for point in range(len(self.lined)))}
        return Counter(self._kind(parts, list(span)) for parts in tests for span in spans)

    def _kind(self, parts: tuple[str, ...], points: list[int]) -> tuple[str, bool]:
        span = "final" if points == [len(self.lined) - 1] else "earlier"
        is_primary = parts == self.panels[self.key].readings.parts
        return "recent" if points == self.recent_points else span, is_primary

    def _judge(self, key: str, a: int, b: int, points: Sequence[int], rate: float) -> Verdict:
        panel = self.panels[key]
        estimate = panel.difference(a, b, points)
        about: Literal["mixes", "runs", "checkpoints"]
        about = "mixes" if panel.has_seeds(a, b) else "runs"
        if not (panel.has_seeds(a) or panel.has_seeds(b)):
            about = "runs" if estimate.knows_scatter else "checkpoints"
            estimate = estimate.as_far_as_known()
        reach, gain = estimate.margin(rate / 2), better_sign(key) * estimate.value
        return Verdict(
            key=key,
            a=panel.score(a, points),
            b=panel.score(b, points),
            difference=estimate.value,
            low=estimate.value - reach,
            high=estimate.value + reach,
            detectable=estimate.detectable(rate / 2),
            verdict="unclear" if abs(gain) <= reach else "b" if gain > 0 else "a",
            about=about,
            rows=panel.readings.rows,
            tasks=len({part.partition(":")[0] for part in panel.readings.parts}),
            possible_tasks=max(1, *(e.scores[key].task_counts[1] for e in self.lined[-1])),
        )

    def _primary(self, wanted: str | None) -> str:
        if wanted is None:
            return next(key for key in (*_PRIMARY_KEYS, *self.panels) if key in self.panels)
        if found := [key for key in self.panels if key.lower() == wanted.strip().lower()]:
            return found[0]
        raise UsageError(
            f"--key: these runs share no items of {wanted!r}. They do of {', '.join(self.panels)}."
        )

    def _refuse_copies(self) -> None:
        """Copies of one run would show no noise between seeds, and so make any gap a verdict."""
        panel = next((p for key, p in self.panels.items() if key.endswith(BPB)), None)
        for mix, table in zip(self.mixes, panel.mixes if panel else [], strict=False):
            for one, other in combinations(range(len(table)), 2):
                if (table[one] == table[other]).all():
                    raise UsageError(
                        f"{mix.seeds[one].run.path} and {mix.seeds[other].run.path} have the same "
                        f"results, so they are not two seeds of {mix.name}."
                    )
