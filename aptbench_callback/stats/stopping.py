"""The stop rules. Each look sees only the evaluations up to it, so a replay decides the same."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import EarlyStopSettings, Settings
from aptbench_callback.stats.baseline import beside, require_same_schedule, shared_points
from aptbench_callback.stats.curves import Curve, parts_of
from aptbench_callback.stats.estimates import ERROR_RATE, Estimate, between_checkpoints
from aptbench_callback.stats.readings import Array, JackknifeTable, read
from aptbench_callback.store.results import Evaluation, StopDecision
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.keys import better_sign, is_ladder
from aptbench_callback.suites.ladder.scores import ladder_keys

# The first this many looks spend half of the error rate, and all later ones the other half.
_HALF_SPENT_AFTER = 20


@dataclass(frozen=True)
class Look:
    step: int
    value: float  # what the rule measures: a gain, a score, or a lead over the baseline
    bound: float  # how far that may be from the truth, towards going on
    stops: bool
    reason: str


@dataclass(frozen=True)
class _Series:
    steps: list[int]
    rows: Array  # signed, so that more is better
    readings: JackknifeTable

    def up_to(self, count: int) -> "_Series":
        return _Series(self.steps[:count], self.rows[:count], self.readings)

    def estimate(self, row: Array, in_checkpoints: float) -> Estimate:
        """`in_checkpoints` is the variance of `row`, where that of one checkpoint is 1."""
        noise = between_checkpoints(self.rows, self.steps, around=len(self.steps))
        assert noise is not None
        return Estimate.of(row, self.readings, noise.times(in_checkpoints))


def baseline_for(curve: Curve, settings: Settings) -> Curve | None:
    if settings.early_stop.rule != "futility" or settings.baseline is None:
        return None
    return Curve.of(RunFolder.open(Path(settings.baseline)), like=curve.evaluations[-1])


def decide(curve: Curve, settings: Settings, baseline: Curve | None) -> StopDecision | None:
    """By the newest look alone: a run that has recovered is not stopped for its past."""
    for look in looks(curve, settings, baseline, newest_only=True):
        if look.stops:
            return StopDecision(step=look.step, reason=look.reason, settings=rule_of(settings))
    return None


def rule_of(settings: Settings) -> dict[str, Any]:
    futile = settings.early_stop.rule == "futility"
    return settings.early_stop.model_dump() | {"baseline": settings.baseline if futile else None}


def looks(
    curve: Curve, settings: Settings, baseline: Curve | None, *, newest_only: bool = False
) -> Iterator[Look]:
    rule = settings.early_stop
    require_key(rule.key, curve.evaluations[-1:])
    warm = replace(curve, evaluations=[e for e in curve.evaluations if e.step > rule.warmup_steps])
    if rule.rule == "futility":
        assert baseline is not None
        series = _lead(warm, baseline, settings)
    else:
        series = _own(warm, rule.key, paired=rule.rule == "plateau")
    if series is None:
        return
    judge = _RULES[rule.rule or ""]
    first = max(3, rule.patience * (2 if rule.rule == "plateau" else 1))  # noise takes three
    counts = range(first, len(series.steps) + 1)
    for count in counts[-1:] if newest_only else counts:
        later = _HALF_SPENT_AFTER + count - first
        share = _HALF_SPENT_AFTER / later / (later + 1)
        yield judge(series.up_to(count), rule, ERROR_RATE * share)


def require_key(key: str, evaluations: Sequence[Evaluation]) -> None:
    if is_ladder(key) and key not in ladder_keys():
        raise UsageError(f"early_stop.key: {key} has no interval. Use ladder, or a tier's key.")
    for evaluation in evaluations:
        if key not in evaluation.scores:
            known = ", ".join(name for name in evaluation.scores if ":" not in name)
            raise UsageError(f"early_stop.key: this run has no {key!r}. It has {known}.")


def _own(curve: Curve, key: str, *, paired: bool) -> _Series | None:
    """A target is a height of the curve on these very items, so only a gain is `paired`."""
    if not (evaluations := [e for e in curve.evaluations if key in e.scores]):
        return None
    readings = JackknifeTable(
        np.array([[evaluation.scores[key].value] for evaluation in evaluations])
    )
    if paired:
        readings = read([*map(curve.sheet, evaluations)], parts_of(key, evaluations)) or readings
    return _Series([e.step for e in evaluations], better_sign(key) * readings.table, readings)


def _lead(curve: Curve, baseline: Curve, settings: Settings) -> _Series | None:
    key = settings.early_stop.key
    if not (lined := shared_points(curve, baseline, settings)):
        return None
    require_same_schedule(curve.run, baseline.run)
    if not (panel := beside(curve, baseline, lined, key)):
        raise UsageError(f"{baseline.run.path} scored no item of {key} under the same prompt.")
    [ours], [theirs] = panel.mixes
    return _Series(panel.steps, better_sign(key) * (ours - theirs), panel.readings)


def _plateau(series: _Series, rule: EarlyStopSettings, rate: float) -> Look:
    """Also looks back 2, 4… times as far, which in time shows a plateau under any noise."""
    rows, span, tried = series.rows, rule.patience, []
    assert rule.min_delta is not None
    while 2 * span <= len(rows):
        windows = span // rule.patience
        gain = (rows[-span:].mean(axis=0) - rows[-2 * span : -span].mean(axis=0)) / windows
        estimate = series.estimate(gain, 2 / span / windows**2)
        tried.append((estimate.value + estimate.margin(rate / 2 / windows), estimate.value, span))
        span *= 2
    bound, value, span = min(tried)
    reason = (
        f"At step {series.steps[-1]}, {rule.key} has reached a plateau: over the last {2 * span} "
        f"evaluations it gained {value:.4g} in each {rule.patience}, and at most {bound:.4g} "
        f"allowing for noise, where min_delta is {rule.min_delta:g}."
    )
    stops = max(bound, tried[0][1]) < rule.min_delta  # not if it has just begun to climb again
    return Look(series.steps[-1], value, bound, stops, reason)


def _target(series: _Series, rule: EarlyStopSettings, rate: float) -> Look:
    assert rule.target is not None
    sign, recent = better_sign(rule.key), series.rows[-rule.patience :]
    estimate = series.estimate(recent.mean(axis=0), 1 / rule.patience)
    bound = estimate.value - estimate.margin(rate)
    reason = (
        f"At step {series.steps[-1]}, {rule.key} has reached its target of {rule.target:g}: over "
        f"the last {rule.patience} evaluations it was {sign * estimate.value:.4g}, and no worse "
        f"than {sign * bound:.4g} allowing for noise."
    )
    stops = bool(min(bound, *recent[:, 0]) >= sign * rule.target)
    return Look(series.steps[-1], sign * estimate.value, sign * bound, stops, reason)


def _futility(series: _Series, rule: EarlyStopSettings, rate: float) -> Look:
    assert rule.min_delta is not None
    recent = series.rows[-rule.patience :]
    estimate = series.estimate(recent.mean(axis=0), 1 / rule.patience)
    bound = estimate.value + estimate.margin(rate)
    reason = (
        f"At step {series.steps[-1]}, {rule.key} trails the baseline: over the last "
        f"{rule.patience} evaluations by {-estimate.value:.4g}, and by at least {-bound:.4g} "
        f"allowing for noise, where min_delta is {rule.min_delta:g}."
    )
    stops = bool(max(bound, *recent[:, 0]) < -rule.min_delta)  # not while it is catching up
    return Look(series.steps[-1], estimate.value, bound, stops, reason)


_RULES: dict[str, Callable[[_Series, EarlyStopSettings, float], Look]] = {
    "plateau": _plateau,
    "target": _target,
    "futility": _futility,
}
