"""Verdicts between runs or mixes. All those of one comparison share one error rate."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats import caveats
from aptbench_callback.stats.curves import Axis, Curve, Mix, line_up, parts_of, require_tokens
from aptbench_callback.stats.estimates import ERROR_RATE, NOISE_SPAN, Estimate, neighbours
from aptbench_callback.stats.leaks import is_checked, leaked_items, listed_items
from aptbench_callback.stats.paired import KeyPanel, NetPanel, Panel, read_panels
from aptbench_callback.store.questions import read_questions
from aptbench_callback.store.results import ItemId, ItemRecord
from aptbench_callback.suites.registry import all_suites, key_info, main_key

Winner = Literal["a", "b", "unclear"]
Scope = Literal["mixes", "runs", "checkpoints"]

_POINTS_IN_MEMORY = 16
_FEW_CLUSTERS = 5
_LARGEST_LOGARITHM = 700  # beyond it a float overflows
# A gain is general if the interval shows that at most this share of it is specific.
_MOST_SPECIFIC_SHARE = 0.5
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
class Net:
    """B/A of a key minus B/A of its control. The numbers are None where that has no meaning."""

    control: str
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Winner = "unclear"


@dataclass(frozen=True)
class Verdict:
    key: str
    a: float
    b: float
    difference: float
    low: float
    high: float
    detectable: float
    verdict: Winner
    about: Scope  # what the evidence allows it to speak of
    rows: int
    tasks: int
    possible_tasks: int
    net: Net | None = None  # where the key has a control


@dataclass(frozen=True)
class Change:
    a: float  # the item's score, in the mean over seeds
    b: float
    contribution: float  # to the key's difference, or for a perplexity to that of its logarithm
    records: tuple[ItemRecord, ItemRecord]  # of each mix's first seed
    title: str
    question: str


@dataclass(frozen=True)
class Standing:
    mix: Mix
    score: float
    against: list[tuple[Mix, Verdict]]  # each other mix, as A

    def names(self, verdict: str) -> list[str]:
        return [other.name for other, outcome in self.against if outcome.verdict == verdict]


class Comparison:
    def __init__(
        self,
        mixes: Sequence[Mix],
        *,
        by: Axis,
        key: str | None,
        last: int,
        net_of: str | None = None,
        exclude: Path | None = None,
    ) -> None:
        if len(mixes) < 2:
            raise UsageError("Name at least two runs or mixes.")
        self.mixes = mixes
        self.curves = curves = [curve for mix in mixes for curve in mix.seeds]
        self.is_of_steps = any(curve.is_one_step for curve in curves)
        self._by = by = "final" if self.is_of_steps else by
        require_tokens(curves, by)
        self.lined = line_up([*_usable(curves, key)], by)
        if not self.lined:
            raise IncomparableError(caveats.why_no_points(curves, by))
        self._shared_points = len(self.lined)
        if len(mixes) > 2:
            self.lined = self.lined[-max(last, NOISE_SPAN) :]
        trained = [index for index, point in enumerate(self.lined) if point[0].step] or [0]
        self.recent_points = trained[-last:]
        keys = {name: key_info(name, e.method) for e in self.lined[-1] for name in e.scores}
        compared = [name for name, key in keys.items() if not key.diagnostic]
        self.listed = listed_items(exclude, curves) if exclude else set()
        self._ends = [(c, e.step) for c, e in zip(curves, self.lined[-1], strict=True)]
        self.leaked = leaked = leaked_items(self._ends) | self.listed
        self.panels = read_panels(mixes, self.lined, compared, lambda _, item: item not in leaked)
        if not self.panels:
            all_leaked = "Nothing is comparable: every shared item has leaked, or is excluded."
            raise IncomparableError(all_leaked if leaked else caveats.why_no_items(curves))
        defaults = [name for suite in all_suites() for name in suite.primary_keys]
        default = next(name for name in (*defaults, *self.panels) if name in self.panels)
        self.key = default if key is None else self._find("--key", key)
        self.net_of = None if net_of is None else self._find("--net-of", net_of)
        self._control, self._net_of_pair = cache(self._choose_control), cache(NetPanel)
        self._refuse_copies()

    @property
    def recent_steps(self) -> list[int]:
        return [self.lined[point][0].step for point in self.recent_points]

    def notes(self) -> list[str]:
        notes = [
            *caveats.evaluations_left_out(self.curves, self._shared_points),
            *caveats.items_left_out(self.curves, self.lined[-1], self.panels, self.leaked),
            *caveats.unlike(self.curves, self.lined, self._by),
        ]
        control = self._control(self.key, 0, 1)
        if control and (count := len(self.panels[control].items.clusters)) < _FEW_CLUSTERS:
            notes.append(
                f"{control} rests on only {count} independent passage{'s' * (count > 1)}, so "
                "intervals net of it are wide. Use a longer control."
            )
        return notes

    def unchecked_runs(self) -> int:
        return sum(not is_checked(curve, step) for curve, step in self._ends)

    def gap_on_leaked(self, a: int, b: int) -> float | None:
        """B minus A, on the primary key's items that were left out."""
        recent = [self.lined[point] for point in self.recent_points]
        panels = read_panels(self.mixes, recent, [self.key], lambda _, item: item in self.leaked)
        panel, points = panels.get(self.key), range(len(recent))
        return panel.score(b, points) - panel.score(a, points) if panel else None

    def recent(self) -> list[Verdict]:
        """Of two mixes: each key, over the last few points."""
        points = self.recent_points
        return [self._judge(key, 0, 1, points, self._rate(key, points)) for key in self.panels]

    def over_time(self, key: str, a: int, b: int) -> list[Verdict]:
        """For a chart: each point has its own 95% interval."""
        return [verdict for [verdict] in self.by_point([key], ERROR_RATE, a, b)]

    def ranking(self) -> list[Standing]:
        """The best first, on the primary key."""
        count, points = len(self.mixes), self.recent_points
        rate = ERROR_RATE / (count * (count - 1) / 2)
        scores = [self.panels[self.key].score(mix, points) for mix in range(count)]
        order = sorted(range(count), key=lambda mix: -self.panels[self.key].key.sign * scores[mix])
        standings = []
        for b in order:
            others = (a for a in order if a != b)
            against = [(self.mixes[a], self._judge(self.key, a, b, points, rate)) for a in others]
            standings.append(Standing(self.mixes[b], scores[b], against))
        return standings

    def kind_of_gain(self, verdict: Verdict) -> Literal["specific", "general", "unclear"] | None:
        """Of a verdict of `recent` or `ranking`. None where the key has no control.

        Failing to show a specific gain is no evidence of a general one, so that needs its own.
        """
        if (net := verdict.net) is None:
            return None
        if verdict.verdict == "unclear" or net.low is None or net.high is None:
            return "unclear"
        if net.verdict == verdict.verdict:
            return "specific"
        change = verdict.difference / verdict.a
        most_specific = max(net.low / change, net.high / change)
        return "general" if most_specific <= _MOST_SPECIFIC_SHARE else "unclear"

    def by_point(
        self, keys: Sequence[str] = (), rate: float | None = None, a: int = 0, b: int = 1
    ) -> list[list[Verdict]]:
        """At each point, these keys or every key. Only a few points are in memory at a time."""
        verdicts: list[list[Verdict]] = [[] for _ in self.lined]
        steps, released = self.panels[self.key].steps, 0
        for start in range(0, len(steps), _POINTS_IN_MEMORY):
            points = needed = range(start, min(start + _POINTS_IN_MEMORY, len(steps)))
            if len(self.curves) == 2:  # without seeds, neighbouring points measure the noise
                first, last = neighbours(steps, start), neighbours(steps, points[-1])
                needed = range(min(start, first.start), max(points.stop, last.stop))
            for point in self.lined[released : needed.start]:
                for curve, evaluation in zip(self.curves, point, strict=True):
                    curve.item_scores(evaluation).loaded = None
            released = needed.start
            for key in keys or self.panels:
                net = self._net_panel(key, a, b)
                panels = [self.panels[key], *([net, net.control] if net else [])]
                for panel in panels:
                    panel.load(needed)
                for index in points:
                    own_rate = rate or self._rate(key, [index])
                    verdicts[index].append(self._judge(key, a, b, [index], own_rate))
                for panel in panels:
                    panel.unload()
        return verdicts

    def _rate(self, key: str, points: list[int]) -> float:
        counts = self._test_counts
        kind = self._kind(self.panels[key].items.parts, points)
        return ERROR_RATE * _SHARES[kind] / sum(_SHARES[made] for made in counts) / counts[kind]

    @cached_property
    def _test_counts(self) -> Counter[tuple[str, bool]]:
        """Keys that are means of the same tasks are one test."""
        tests = {panel.items.parts for panel in self.panels.values()}
        spans = {tuple(self.recent_points), *((point,) for point in range(len(self.lined)))}
        return Counter(self._kind(parts, list(span)) for parts in tests for span in spans)

    def _kind(self, parts: tuple[str, ...], points: list[int]) -> tuple[str, bool]:
        span = "final" if points == [len(self.lined) - 1] else "earlier"
        is_primary = parts == self.panels[self.key].items.parts
        return "recent" if points == self.recent_points else span, is_primary

    def _judge(self, key: str, a: int, b: int, points: Sequence[int], rate: float) -> Verdict:
        panel = self.panels[key]
        estimate, about = _estimate(panel, a, b, points)
        margin = estimate.margin(rate / 2)
        possible = (e.scores[key].task_counts[1] for e in self.lined[-1] if key in e.scores)
        return Verdict(
            key=key,
            a=panel.score(a, points),
            b=panel.score(b, points),
            difference=estimate.value,
            low=estimate.value - margin,
            high=estimate.value + margin,
            detectable=estimate.detectable(rate / 2),
            verdict=_winner(panel.key.sign * estimate.value, margin),
            about=about,
            rows=panel.items.rows,
            tasks=len({task.key.task for task in panel.items.tasks}),
            possible_tasks=max(1, *possible),
            net=self._net(key, a, b, points, rate),
        )

    def _net(self, key: str, a: int, b: int, points: Sequence[int], rate: float) -> Net | None:
        if (control := self._control(key, a, b)) is None:
            return None
        if control == key:
            return Net(control, 0.0, 0.0, 0.0)
        if (panel := self._net_panel(key, a, b)) is None:
            return Net(control)
        estimate, _ = _estimate(panel, a, b, points)
        value, margin = estimate.value, estimate.margin(rate / 2)
        if not abs(value) + margin < _LARGEST_LOGARITHM:  # or NaN, from a score of zero
            return Net(control)
        ratio = panel.control.score(b, points) / panel.control.score(a, points)
        difference, low, high = (ratio * math.expm1(value + n * margin) for n in (0, -1, 1))
        return Net(control, difference, low, high, _winner(panel.own.key.sign * value, margin))

    def _net_panel(self, key: str, a: int, b: int) -> NetPanel | None:
        control = self._control(key, a, b)
        if not control or control == key or not _same_unit(self.panels[key], self.panels[control]):
            return None
        return self._net_of_pair(self.panels[key], self.panels[control])

    def _choose_control(self, key: str, a: int, b: int) -> str | None:
        """The one named, or the key's matched one, or else the one that explains the most."""

        def change(name: str) -> float:
            before, after = (self.panels[name].score(mix, self.recent_points) for mix in (a, b))
            return (after - before) / (before or 1)

        own = self.panels[key]
        if self.net_of or own.key.is_control:
            return self.net_of
        if own.key.control in self.panels:
            return own.key.control
        found = [n for n, p in self.panels.items() if p.key.is_control and _same_unit(own, p)]
        return max(found, key=lambda name: change(name) * change(key), default=None)

    def _find(self, flag: str, wanted: str) -> str:
        if found := [key for key in self.panels if key.lower() == wanted.strip().lower()]:
            return wanted if wanted in found else found[0]
        raise UsageError(
            f"{flag}: these runs share no items of {wanted!r}. They do of {', '.join(self.panels)}."
        )

    def _refuse_copies(self) -> None:
        """Copies of one run would show no noise between seeds, and so make any gap a verdict."""
        panel = next((panel for panel in self.panels.values() if panel.key.per), None)
        means = panel.means(self.recent_points) if panel else []
        for mix, seeds in zip(self.mixes, means, strict=False):
            for one, other in combinations(range(len(seeds)), 2):
                if (seeds[one] == seeds[other]).all():
                    raise UsageError(
                        f"{mix.seeds[one].run.path} and {mix.seeds[other].run.path} have the same "
                        f"results, so they are not two seeds of {mix.name}."
                    )


def largest_changes(comparison: Comparison, count: int) -> list[Change]:
    """The items on which two mixes differ most: on the primary key, at the last common point."""
    runs = list(zip(comparison.curves, comparison.lined[-1], strict=True))
    split, changes = len(comparison.mixes[0].seeds), []
    first, second = (
        {ItemId.of(record): record for record in curve.run.items(evaluation)}
        for curve, evaluation in (runs[0], runs[split])
    )
    tasks = comparison.panels[comparison.key].items.tasks
    questions = read_questions(runs[0][0].run, runs[0][1])
    for task in tasks:
        amounts = task.key.scale * task.amounts([curve.item_scores(e) for curve, e in runs])
        means = [np.mean(side, axis=0) for side in (amounts[:split], amounts[split:])]
        sizes = np.array(list(task.sizes.values()))
        shares = (means[1] - means[0]) / sizes.sum() / len(tasks)
        scores = [side / np.where(sizes, sizes, 1) for side in means]
        if task.key.exponential:
            scores = [np.exp(np.minimum(side, _LARGEST_LOGARITHM)) for side in scores]
        columns = (column.tolist() for column in (*scores, shares))
        for item, a, b, share in zip(task.sizes, *columns, strict=True):
            if not math.isclose(a, b):
                asked = questions.title(first[item]), questions.of(first[item])
                changes.append(Change(a, b, share, (first[item], second[item]), *asked))
    return sorted(changes, key=lambda change: -abs(change.contribution))[:count]


def _usable(curves: Sequence[Curve], key: str | None) -> Iterator[Curve]:
    """The steps that have their items, and each task of the primary key that all the runs have.

    Only items that every step has are compared, so a step from before a task was added would
    take that task out of the verdict.
    """
    names = {name: None for curve in curves for e in curve.evaluations for name in e.scores}
    spelled = (name for name in names if key and name.lower() == key.strip().lower())
    primary = next(spelled, None) or main_key(names) or ""
    parts = set.intersection(*(set(parts_of(primary, curve.evaluations)) for curve in curves))
    for curve in curves:
        usable = curve.where(lambda e: parts <= e.scores.keys()).with_items()
        if not usable.evaluations:
            raise IncomparableError(f"The files with the items of {curve.run.path} are damaged.")
        yield usable


def _estimate(panel: Panel, a: int, b: int, points: Sequence[int]) -> tuple[Estimate, Scope]:
    estimate = panel.difference(a, b, points)
    if panel.has_seeds(a) or panel.has_seeds(b):
        return estimate, "mixes" if panel.has_seeds(a, b) else "runs"
    return estimate.as_far_as_known(), "runs" if estimate.knows_noise else "checkpoints"


def _winner(gain: float, margin: float) -> Winner:
    return "unclear" if abs(gain) <= margin else "b" if gain > 0 else "a"


def _same_unit(one: KeyPanel, other: KeyPanel) -> bool:
    """A percentage of accuracy is no measure of a percentage of bits per byte."""
    first, second = ((own.key.unit, own.key.sign, own.merged) for own in (one, other))
    return first == second
