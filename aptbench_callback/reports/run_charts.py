"""What the report's charts show. A mix has one colour in all of them."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from aptbench_callback.reports import verdicts
from aptbench_callback.reports.charts import (
    COLOURS,
    GREY,
    Bar,
    Bars,
    Chart,
    Line,
    Lines,
    Picture,
    Range,
    palette,
)
from aptbench_callback.stats.compare import Comparison, Verdict
from aptbench_callback.stats.curves import Curve, Mix, jumps, parts_of, run_names
from aptbench_callback.stats.forecast import forecast_of
from aptbench_callback.store.results import Score
from aptbench_callback.store.run_folder import read_log
from aptbench_callback.suites.registry import featured_keys, key_info

_LONGEST_NAME = 20
_MOST_LOSS_POINTS = 1000
_BANDS = "Bands are 95% intervals for each step alone. The bars give the verdict."
Colours = dict[str, str]  # by verdict


def of_comparison(comparison: Comparison, axis: str) -> Picture:
    names, colours = _short_names(comparison), palette(len(comparison.mixes))
    x = [getattr(point[0], axis) or 0 for point in comparison.lined]
    if len(names) == 2:
        (a, b), sides = names, {"a": colours[0], "b": colours[1], "unclear": GREY}
        first, *others = verdicts.distinct_verdicts(comparison)
        featured = [first, *(v for v in others if key_info(v.key).featured)]
        unit = key_info(first.key).unit
        shown = [(_label(v), v, sides, 0, 1) for v in featured if key_info(v.key).unit == unit]
        rest = [(_label(v), v, sides) for v in featured if key_info(v.key).unit == "%" != unit]
    else:
        best, rest, shown = comparison.ranking()[0], [], []
        leader = comparison.mixes.index(best.mix)
        a, b = "the other", names[leader]
        for mix, verdict in best.against:
            other = comparison.mixes.index(mix)
            sides = dict.fromkeys(("a", "b", "unclear"), colours[other])
            shown.append((f"vs {names[other]}", verdict, sides, other, leader))
    main = _bars([entry[:3] for entry in shown], a, b)
    if len(main) == 1 and any(verdict.verdict != "unclear" for _, verdict, _ in rest):
        main += _bars(rest, a, b)[:1]
    small: list[Chart] = []
    for label, verdict, sides, one, other in shown if len(x) > 2 else []:
        over_time, colour = comparison.over_time(verdict.key, one, other), sides[verdict.verdict]
        gaps = [Range(v.difference, *verdicts.interval(v)) for v in over_time]
        line = Line(f"{names[other]} minus {names[one]}", x, gaps, colour)
        small.append(Lines(label.partition("\n")[0], axis, [line], (0, "")))
    return Picture(main, small, f"{b} minus {a} over time. {_BANDS}")


def _label(verdict: Verdict) -> str:
    name, tasks, possible = verdicts.label(verdict.key), verdict.tasks, verdict.possible_tasks
    return f"{name}\n{tasks} of {possible} tasks" if 1 < possible > tasks else name


def _short_names(comparison: Comparison) -> list[str]:
    """Long names lose the words that all begin and end with, so that they stay apart when cut."""
    names = [mix.name for mix in comparison.mixes]
    words = [re.findall(r"[/_ -]*[^/_ -]+", name) for name in names]
    fewest = min(map(len, words))
    start, end = (
        next((n for n in range(fewest) if len({own[::way][n] for own in words}) > 1), fewest)
        for way in (1, -1)
    )
    if max(map(len, names)) <= _LONGEST_NAME or start + end >= fewest:
        return names
    start = max(0, start - 1)  # one stays, as it often says what a number is
    middles = ("".join(own[start : len(own) - end]).lstrip("/_ -") for own in words)
    return ["…" * bool(start) + middle + "…" * bool(end) for middle in middles]


def _bars(named: Sequence[tuple[str, Verdict, Colours]], a: str, b: str) -> list[Chart]:
    """The differences, and beside them those net of the control."""
    info = key_info(named[0][1].key)
    sides = (b, a) if info.lower_is_better else (a, b)
    bars, nets = [], []
    for label, verdict, colours in named:
        text = verdicts.format_gap(verdict.key, verdict.difference, "+")
        text += " (unclear)" * (verdict.verdict == "unclear")
        found = Range(verdict.difference, *verdicts.interval(verdict))
        bars.append(Bar(label, found, text, colours[verdict.verdict]))
        if (net := verdict.net) and (ends := verdicts.net_range(verdict)):
            text = f"{ends[0]:+.1%}" + " (unclear)" * (net.verdict == "unclear")
            found = Range(*(100 * min(end, verdicts.net_reach(ends[0])) for end in ends))
            nets.append(Bar(label, found, text, colours[net.verdict]))
    unit = info.unit.replace("%", "points of accuracy")
    charts: list[Chart] = [Bars(f"Difference in {unit or info.name}", bars, sides)]
    return charts + [Bars("Net of the control, in %", nets, sides)] * bool(nets)


def of_run(curve: Curve, key: str) -> Picture:
    latest, unit, direction = curve.evaluations[-1], key_info(key).unit, verdicts.direction(key)
    names = [name for name in featured_keys(latest.scores) if key_info(name).unit == unit]
    keys = verdicts.distinct_keys(names, key, lambda name: parts_of(name, [latest]))
    if len(curve.evaluations) < 2:
        scores = {k: latest.scores[k] for k in keys}
        bars = [
            Bar(verdicts.label(k), _range(score), key_info(k).format(score.value), COLOURS[0])
            for k, score in scores.items()
        ]
        return Picture([Bars(f"Scores in {unit or key} ({direction})", bars)], [])
    first, *others = (_with_forecast(curve, name) for name in keys)
    title = _title(key) + "".join(f"; dashed: {own.name}" for own in first.lines[1:])
    training = curve.run.last_training()
    rule = training.settings.get("early_stop", {}) if training else {}
    if rule.get("key") == key and (target := rule.get("target")) is not None:
        first = first._replace(level=(target, f"target {target:g}"))
    moving = [chart for chart in others if len({r.value for r in chart.lines[0].ranges}) > 1]
    marks = [after for _, after in jumps(curve, key)]
    return Picture([first._replace(title=title, marks=marks)], [*moving])


def _with_forecast(curve: Curve, key: str) -> Lines:
    label = verdicts.label(key)
    if not (forecast := forecast_of(curve, key)):
        return Lines(label, "step", [_scores(label, COLOURS[0], curve, "step", key)])
    # The first few scores are far worse, and would flatten the rest.
    first = min([forecast.fitted_steps[0] / 2, *(before for before, _ in jumps(curve, key))])
    recent = curve.where(lambda evaluation: evaluation.step >= first)
    seen = _scores(label, COLOURS[0], recent, "step", key)
    seen = seen._replace(ranges=[Range(own.value) for own in seen.ranges])
    path = [forecast.at(forecast.fitted_steps[-1]), *forecast.path(20)]
    limits = {0: -math.inf, forecast.history.ceiling: math.inf} if forecast.decay_unknown else {}
    ahead = [Range(p.value, limits.get(p.low, p.low), limits.get(p.high, p.high)) for p in path]
    name = f"the forecast{forecast.decay_caveat}"
    return Lines(label, "step", [seen, Line(name, [p.step for p in path], ahead, COLOURS[0], "--")])


def curve_charts(mixes: Sequence[Mix], axis: str, primary: str) -> tuple[list[Lines], list[str]]:
    """With a line for each seed. Also the keys that get none, being flat or at chance."""
    seeds = iter(run_names([curve.run for mix in mixes for curve in mix.seeds]))
    runs = [
        (mix.name + f" ({next(seeds)})" * (len(mix.seeds) > 1), colour, curve)
        for mix, colour in zip(mixes, palette(len(mixes)), strict=True)
        for curve in mix.seeds
    ]
    if all(len(curve.evaluations) < 2 for *_, curve in runs):
        return [], []
    evaluations = [evaluation for *_, curve in runs for evaluation in curve.evaluations]
    names = featured_keys(key for evaluation in evaluations for key in evaluation.scores)
    charts, empty = [], []
    for key in verdicts.distinct_keys(names, primary, lambda name: parts_of(name, evaluations)):
        scores = [evaluation.scores[key] for evaluation in evaluations if key in evaluation.scores]
        if len({s.value for s in scores}) < 2 or all(s.above_chance is False for s in scores):
            empty.append(key)
            continue
        lines = [_scores(*run, axis, key) for run in runs]
        chance = None if scores[-1].chance is None else (scores[-1].chance, "chance")
        charts.append(Lines(_title(key), axis, [line for line in lines if line.x], chance))
    if losses := [line for run in runs for line in _loss(*run, axis)]:
        title = "training loss" + "\n(not comparable between mixes)" * (len(mixes) > 1)
        charts.append(Lines(title, axis, losses))
    return charts, empty


def _title(key: str) -> str:
    unit = key_info(key).unit.replace("%", "% right")
    return f"{verdicts.label(key)}{f', in {unit}' * bool(unit)}\n({verdicts.direction(key)})"


def _scores(name: str, colour: str, curve: Curve, axis: str, key: str) -> Line:
    scored = [e for e in curve.evaluations if key in e.scores and getattr(e, axis) is not None]
    ranges = [_range(e.scores[key]) for e in scored]
    x = [getattr(e, axis) for e in scored]
    return Line(name, x, ranges, colour, "-" if len(x) > 1 else "o")


def _loss(name: str, colour: str, curve: Curve, axis: str) -> Iterator[Line]:
    points = [(getattr(row, axis), row.loss) for row in read_log(curve.run)]
    if len(points := [point for point in points if None not in point]) > 1:
        parts = np.array_split(np.array(points), min(len(points), _MOST_LOSS_POINTS))
        x, y = np.array([part.mean(axis=0) for part in parts]).T.tolist()
        yield Line(name, x, [*map(Range, y)], colour)


def _range(score: Score) -> Range:
    low, high = (math.nan if end is None else end for end in (score.low, score.high))
    return Range(score.value, low, high)
