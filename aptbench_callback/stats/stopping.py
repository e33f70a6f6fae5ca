"""The stop rules. Each look sees only the evaluations up to it, so a replay decides the same."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import EarlyStopSettings, Settings
from aptbench_callback.stats.curves import Curve, Mix, line_up, parts_of
from aptbench_callback.stats.estimates import (
    ERROR_RATE,
    NOISE_SPAN,
    Estimate,
    JackknifeTable,
    between_checkpoints,
)
from aptbench_callback.stats.forecast import (
    CALIBRATION,
    Calibration,
    Forecast,
    History,
    NoForecastError,
    history_of,
    last_step_of,
    logged_rates,
    schedule_settings,
)
from aptbench_callback.stats.leaks import leaked_items, without
from aptbench_callback.stats.paired import KeyPanel, jackknife_table, read_panels
from aptbench_callback.store.lineage import Schedule
from aptbench_callback.store.results import (
    LEAKED,
    MERGED,
    Difference,
    Evaluation,
    ItemId,
    Merged,
    StopDecision,
)
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.suites.registry import key_info, listed_keys, means_the_same
from aptbench_callback.suites.scoring import Array

_SAME_RATE_WITHIN = 1e-3
_SAME_SPAN_WITHIN = 0.2
_SAME_BATCH_WITHIN = 0.1  # mixes differ in their padding
# The first this many looks spend half of the error rate, and all later ones the other half.
_HALF_SPENT_AFTER = 20
# The forecast rule looks once in each twentieth of the schedule from 20% to 90%: at the first
# evaluation past its middle.
_FORECAST_LOOKS = np.arange(0.225, 0.9, 0.05)


def shared_points(curve: Curve, baseline: Curve, settings: Settings) -> list[list[Evaluation]]:
    curve, baseline = curve.with_items(), baseline.with_items()
    counted = all(c.evaluations and c.evaluations[-1].tokens is not None for c in (curve, baseline))
    if counted and settings.every_tokens:
        return line_up([curve, baseline], "tokens")
    lined = line_up([curve, baseline], "step")
    ours, theirs = (e.tokens for e in lined[-1]) if lined else (None, None)
    if ours and theirs and not math.isclose(ours, theirs, rel_tol=_SAME_BATCH_WITHIN):
        raise UsageError(
            f"By step {lined[-1][0].step:,}, {baseline.run.path} had seen {theirs:,} tokens, and "
            f"this run {ours:,}. Set every_tokens to line them up by tokens."
        )
    return lined


def _like_windows(lined: list[list[Evaluation]], key: str) -> list[list[Evaluation]]:
    """The points at which both runs' merged scores are of as long a share of the run."""
    if not key.startswith(MERGED):
        return lined

    def alike(ours: Merged | None, theirs: Merged | None) -> bool:
        if not (ours and theirs and len(ours.steps) == len(theirs.steps)):
            return False
        spans = (1 - own.steps[0] / max(1, own.steps[-1]) for own in (ours, theirs))
        return math.isclose(*spans, rel_tol=_SAME_SPAN_WITHIN)

    return [point for point in lined if alike(point[0].merged, point[1].merged)]


def beside(
    curve: Curve, baseline: Curve, lined: list[list[Evaluation]], key: str
) -> KeyPanel | None:
    """The run is mix 0, and the baseline mix 1."""
    leaked = leaked_items(zip((curve, baseline), (e.step for e in lined[-1]), strict=True))
    mixes = [Mix("run", [curve]), Mix("baseline", [baseline])]
    return read_panels(mixes, lined, [key], lambda _, item: item not in leaked).get(key)


def latest_differences(curve: Curve, baseline: Curve, settings: Settings) -> dict[str, Difference]:
    """The run minus the baseline at the run's last evaluation, if the baseline has that point."""
    lined, latest = shared_points(curve, baseline, settings)[-NOISE_SPAN:], curve.evaluations[-1]
    if not lined or lined[-1][0] is not latest:
        return {}
    differences = {}
    for key in latest.scores:
        wanted = key_info(key, latest.method).headline or key == settings.early_stop.key
        alike = _like_windows(lined, key) if wanted else []
        if alike and alike[-1] is lined[-1] and (panel := beside(curve, baseline, alike, key)):
            estimate = panel.difference(1, 0, [len(alike) - 1]).as_far_as_known()
            value, margin = estimate.value, estimate.margin(ERROR_RATE / 2)
            differences[key] = Difference(
                value=value, low=value - margin, high=value + margin, rows=panel.items.rows
            )
    if not differences:
        raise UsageError(f"{baseline.run.path} scored no item under the same prompt as this run.")
    return differences


def require_same_plan(schedule: Schedule | None, baseline: RunFolder) -> None:
    """What can be known before the first step."""
    theirs = schedule_settings(baseline)
    if schedule and theirs and schedule != theirs:
        name = next(name for name in schedule | theirs if schedule.get(name) != theirs.get(name))
        raise _refusal(baseline, f"its {name} is {theirs.get(name)}, not {schedule.get(name)}")
    if not theirs and not logged_rates(baseline):
        raise _refusal(baseline, "it recorded none")


def require_same_schedule(run: RunFolder, baseline: RunFolder) -> None:
    """The logged rates count too: a scheduler that the user built is in no setting."""
    require_same_plan(schedule_settings(run), baseline)
    ours, theirs = logged_rates(run), logged_rates(baseline)
    shared = sorted(ours.keys() & theirs.keys())
    for step in shared:
        if not math.isclose(ours[step], theirs[step], rel_tol=_SAME_RATE_WITHIN):
            found = f"its rate at step {step:,} was {theirs[step]:.4g}, not {ours[step]:.4g}"
            raise _refusal(baseline, found)
    if not shared and not (schedule_settings(run) and schedule_settings(baseline)):
        raise _refusal(baseline, "the two have logged no learning_rate at the same step")


def _refusal(baseline: RunFolder, found: str) -> UsageError:
    return UsageError(
        f"The futility rule needs a baseline with this run's learning-rate schedule, since scores "
        f"often jump when the rate decays. That is not so of {baseline.path}: {found}."
    )


@dataclass(frozen=True)
class Look:
    step: int
    value: float  # what the rule measures: a gain, a score, a lead over the baseline, or a forecast
    bound: float  # how far that may be from the truth, towards going on
    stops: bool
    reason: str
    open: bool = False  # the bound is only the best that the score can be
    in_doubt: bool = False  # a forecast that no run is stopped on


@dataclass(frozen=True)
class _Series:
    steps: Sequence[int]
    rows: Array  # signed, so that more is better
    items: JackknifeTable
    unread: int = 0  # earlier evaluations, which only count as looks
    merged: int = 1

    def up_to(self, count: int) -> "_Series":
        return replace(self, steps=self.steps[:count], rows=self.rows[:count])

    def estimate(self, row: Array, count: int, factor: float = 1) -> Estimate:
        """`row` has `factor` times the variance of a mean of `count` neighbouring rows."""
        noise = between_checkpoints(self.rows, self.steps, len(self.steps), self.merged)
        assert noise is not None
        return Estimate.of(row, self.items, noise.times(factor / max(count, self.merged)))


def baseline_for(curve: Curve, settings: Settings) -> Curve | None:
    if not settings.early_stop.needs_baseline or settings.baseline is None:
        return None
    return Curve.of(RunFolder.open(Path(settings.baseline)), like=curve.evaluations[-1])


def decide(curve: Curve, settings: Settings, baseline: Curve | None) -> StopDecision | None:
    """By the newest look alone: a run that has recovered is not stopped for its past."""
    for look in looks(curve, settings, baseline, newest_only=True):
        if look.stops:
            return StopDecision(step=look.step, reason=look.reason, settings=rule_of(settings))
    return None


def rule_of(settings: Settings) -> dict[str, Any]:
    rule = settings.early_stop
    return rule.model_dump() | {"baseline": settings.baseline if rule.needs_baseline else None}


def looks(
    curve: Curve, settings: Settings, baseline: Curve | None, *, newest_only: bool = False
) -> Iterator[Look]:
    """Each leaves out the items that had leaked by then, into the run or its baseline."""
    key, latest = settings.early_stop.key, curve.evaluations[-1]
    if not key_info(key).stoppable:
        raise UsageError(f"early_stop.key: {key} has no interval, so no rule can be sure of it.")
    if key not in latest.scores:
        known = ", ".join(listed_keys(latest.scores))
        raise UsageError(f"early_stop.key: this run has no {key!r}. It has {known}.")
    shares = groupby(
        curve.evaluations, lambda e: e.scores[LEAKED].value if LEAKED in e.scores else 0
    )
    periods = [{evaluation.step for evaluation in own} for _, own in shares]
    for steps in periods[-1:] if newest_only else periods:
        so_far = replace(curve, evaluations=[e for e in curve.evaluations if e.step <= max(steps)])
        leaked = leaked_items((own, math.inf) for own in (so_far, baseline) if own)
        for look in _looks_without(leaked, so_far, settings, baseline, newest_only):
            if newest_only or look.step in steps:
                left_out = f" {len(leaked):,} leaked items are left out." * bool(leaked)
                yield replace(look, reason=look.reason + left_out)


def _looks_without(
    leaked: set[ItemId], whole: Curve, settings: Settings, baseline: Curve | None, newest_only: bool
) -> Iterable[Look]:
    rule = settings.early_stop
    curve = whole if rule.rule == "futility" else without(whole, leaked, [rule.key])
    if leaked and rule.key not in curve.evaluations[-1].scores:
        raise UsageError(f"early_stop.key: every item of {rule.key} has leaked.")
    scored = [e for e in curve.evaluations if e.step > rule.warmup_steps and e.is_settled(rule.key)]
    merged = curve.evaluations[-1].merge_size(rule.key)
    steps, values = [e.step for e in scored], [e.scores[rule.key].value for e in scored]
    if rule.rule == "forecast":
        goal, called = _goal(curve, rule, baseline and without(baseline, leaked, [rule.key]))
        history = replace(history_of(curve, rule.key), steps=steps, values=values)
        history = replace(history, data_changes=settings.data_changes or history.data_changes)
        return forecast_looks(history, goal, called, newest_only=newest_only)
    if rule.rule == "futility":
        assert baseline is not None
        series = _lead(replace(curve, evaluations=scored), baseline, settings, newest_only)
        return _looks(series, rule, newest_only) if series else []
    plain = list(looks_at_scores(steps, values, rule, newest_only=newest_only, merged=merged))
    if rule.rule == "target" or not scored:  # a target is a height on these very items
        return plain
    # The items' noise only widens the bound, so a run that goes on without it needs none read.
    if newest_only and not any(look.stops for look in plain):
        return []
    scored = whole.where(lambda e: e.step in steps).with_items().evaluations
    items = scored and jackknife_table(
        [*map(whole.item_scores, scored)], parts_of(rule.key, scored), lambda _, i: i not in leaked
    )
    if not items:
        return plain
    steps, rows = [evaluation.step for evaluation in scored], key_info(rule.key).sign * items.table
    return _looks(_Series(steps, rows, items, 0, merged), rule, newest_only)


def looks_at_scores(
    steps: Sequence[int],
    values: Sequence[float],
    rule: EarlyStopSettings,
    *,
    newest_only: bool = False,
    merged: int = 1,
) -> Iterator[Look]:
    """Without the items' noise. For futility, the values are the run's minus the baseline's."""
    table = key_info(rule.key).sign * np.array(values, dtype=float).reshape(-1, 1)
    return _looks(_Series(steps, table, JackknifeTable(table), 0, merged), rule, newest_only)


def _looks(series: _Series, rule: EarlyStopSettings, newest_only: bool) -> Iterator[Look]:
    first = max(3, rule.patience * (2 if rule.rule == "plateau" else 1))  # noise takes three
    counts = range(first, series.unread + len(series.steps) + 1)
    for count in counts[-1:] if newest_only else counts:
        later = _HALF_SPENT_AFTER + count - first
        share = _HALF_SPENT_AFTER / later / (later + 1)
        yield _RULES[rule.rule or ""](series.up_to(count - series.unread), rule, ERROR_RATE * share)


def _lead(curve: Curve, baseline: Curve, settings: Settings, newest_only: bool) -> _Series | None:
    rule = settings.early_stop
    if not (lined := shared_points(curve, baseline, settings)):
        return None
    require_same_schedule(curve.run, baseline.run)
    if not (lined := _like_windows(lined, rule.key)):
        raise UsageError(
            f"{baseline.run.path} has no {rule.key} of windows like this run's. Both need the "
            "same merge, and the same steps between evaluations."
        )
    unread = max(0, len(lined) - max(rule.patience, NOISE_SPAN)) if newest_only else 0
    if not (panel := beside(curve, baseline, lined[unread:], rule.key)):
        raise UsageError(f"{baseline.run.path} scored no item of {rule.key} under the same prompt.")
    gaps = panel.gaps(1, 0)
    return _Series(panel.steps, panel.key.sign * gaps.table, gaps, unread, panel.merged)


def _goal(curve: Curve, rule: EarlyStopSettings, baseline: Curve | None) -> tuple[float, str]:
    """The score that the run's end must reach, and what it means to miss it."""
    if rule.target is not None:
        return rule.target, f"miss its target of {rule.target:g}"
    assert baseline is not None and rule.min_delta is not None
    path, ours = baseline.run.path, curve.evaluations[-1]
    final = baseline.evaluations[-1] if baseline.evaluations else None
    if not (final and means_the_same(rule.key, final, ours)):
        raise UsageError(f"{path} has no {rule.key} on this run's items and prompts.")
    if final.step < (last_step_of(baseline.run) or 0):
        raise UsageError(f"{path} has no final score: it has not reached the end of its schedule.")
    score = final.scores[rule.key].value
    return (
        score - key_info(rule.key).sign * rule.min_delta,
        f"trail the baseline's final score of {score:.4g} by more than {rule.min_delta:g}",
    )


def forecast_looks(
    history: History,
    goal: float,
    missing_it: str,
    *,
    newest_only: bool = False,
    calibration: Calibration = CALIBRATION,
) -> Iterator[Look]:
    """A look at which no forecast can be made is left out, with its share of the error rate."""
    places = np.searchsorted(history.steps, _FORECAST_LOOKS * history.end)
    steps = sorted({history.steps[place] for place in places if place < len(history.steps)})
    for step in steps[-1:] if newest_only else steps:
        with suppress(NoForecastError):
            forecast = Forecast(history.up_to(step), calibration)
            end = forecast.at(history.end, ERROR_RATE / len(_FORECAST_LOOKS))
            best = end.high if history.ceiling else end.low
            reason = (
                f"At step {step}, {history.key} is forecast to {missing_it}: it should end at "
                f"{end.value:.4g} at step {end.step}, and at best at {best:.4g}."
            )
            reason = " ".join([reason, *forecast.notes()])
            stops = (best < goal if history.ceiling else best > goal) and forecast.is_sound
            is_open, in_doubt = forecast.decay_unknown, not forecast.is_sound
            yield Look(int(step), end.value, best, stops, reason, is_open, in_doubt)


def _plateau(series: _Series, rule: EarlyStopSettings, rate: float) -> Look:
    """Also looks back 2, 4… times as far, which in time shows a plateau under any noise."""
    rows, span, tried = series.rows, rule.patience, []
    assert rule.min_delta is not None
    while 2 * span <= len(rows):
        periods = span // rule.patience
        gain = (rows[-span:].mean(axis=0) - rows[-2 * span : -span].mean(axis=0)) / periods
        estimate = series.estimate(gain, span, 2 / periods**2)
        tried.append((estimate.value + estimate.margin(rate / 2 / periods), estimate.value, span))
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
    sign, recent = key_info(rule.key).sign, series.rows[-rule.patience :]
    estimate = series.estimate(recent.mean(axis=0), rule.patience)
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
    estimate = series.estimate(recent.mean(axis=0), rule.patience)
    bound = estimate.value + estimate.margin(rate)
    reason = (
        f"At step {series.steps[-1]}, {rule.key} trails the baseline: over the last "
        f"{rule.patience} evaluations by {-estimate.value:.4g}, and by at least {-bound:.4g} "
        f"allowing for noise, where min_delta is {rule.min_delta:g}."
    )
    stops = bool(max(bound, *recent[:, 0]) < -rule.min_delta)  # not while it is catching up
    return Look(series.steps[-1], estimate.value, bound, stops, reason)


_RULES = {"plateau": _plateau, "target": _target, "futility": _futility}
