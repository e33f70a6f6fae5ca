"""The report's first picture: the answer, drawn. It stands alone as a PNG or SVG file."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from aptbench_callback.reports.page import COLOURS
from aptbench_callback.reports.verdicts import (
    Answer,
    direction,
    distinct_keys,
    distinct_verdicts,
    fine,
    interval,
    net_range,
    net_reach,
)
from aptbench_callback.stats.compare import Comparison, Verdict
from aptbench_callback.stats.curves import Curve, parts_of
from aptbench_callback.stats.estimates import ERROR_RATE
from aptbench_callback.stats.forecast import Forecast
from aptbench_callback.store.results import Evaluation
from aptbench_callback.suites.registry import featured_keys, key_info

WIDE, NARROW = 10.0, 3.7  # inches
_GREY = "#767676"
_LONGEST_NAME = 20
_BANDS = "Bands are 95% intervals; the bars above are wider, so that all hold at once."
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#bbb",
    "axes.formatter.useoffset": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a run's name may hold dollar signs
}


class Range(NamedTuple):
    value: float
    low: float
    high: float


class Bar(NamedTuple):
    label: str
    range: Range
    text: str
    colour: str


@dataclass
class Bars:
    """Values with their intervals, one above the other."""

    title: str
    bars: list[Bar]
    sides: tuple[str, str] | None = None  # who is better to the left and to the right of zero


class Line(NamedTuple):
    x: Sequence[float]
    ranges: Sequence[Range]
    colour: str
    style: str = "-"


@dataclass
class Lines:
    title: str
    lines: list[Line]
    is_difference: bool = True
    own_scale: bool = False
    target: float | None = None


@dataclass
class Picture:
    main: list[Bars | Lines]
    small: list[Lines] = field(default_factory=list)
    small_title: str = ""
    axis: str = "step"


def of_comparison(comparison: Comparison, axis: str) -> Picture:
    x = [getattr(point[0], axis) or 0 for point in comparison.lined]
    picture = (_of_two if len(comparison.mixes) == 2 else _of_many)(comparison, x)
    picture.axis = axis
    if len(x) < 3:
        picture.small = []
    return picture


def _of_two(comparison: Comparison, x: list[int]) -> Picture:
    (a, b), unit = _short_names(comparison), key_info(comparison.key).unit
    colours = {"a": COLOURS[0], "b": COLOURS[1], "unclear": _GREY}
    first, *others = distinct_verdicts(comparison)
    featured = [first, *(v for v in others if key_info(v.key).featured)]
    shown = [verdict for verdict in featured if key_info(verdict.key).unit == unit]
    picture = Picture(_bars([(v.key, v) for v in shown], a, b, colours))
    rest = [verdict for verdict in featured if key_info(verdict.key).unit == "%" != unit]
    if len(picture.main) == 1 and any(verdict.verdict != "unclear" for verdict in rest):
        picture.main += _bars([(v.key, v) for v in rest], a, b, colours)[:1]
    picture.small_title = f"{b} minus {a} over time. {_BANDS}"
    for verdict in shown:
        over_time = comparison.over_time(verdict.key)
        line = Line(
            x, [Range(v.difference, *interval(v)) for v in over_time], colours[verdict.verdict]
        )
        picture.small.append(Lines(verdict.key, [line]))
    nets = [net for verdict in comparison.over_time(first.key) if (net := _net(verdict))]
    if first.net and len(nets) == len(x):
        line = Line(x, nets, colours[first.net.verdict])
        picture.small.append(Lines("net of control, %", [line], own_scale=True))
    return picture


def _of_many(comparison: Comparison, x: list[int]) -> Picture:
    best, mixes = comparison.ranking()[0], comparison.mixes
    panel, names = comparison.panels[comparison.key], [mix.name for mix in mixes]
    colours = {"a": COLOURS[0], "b": COLOURS[1], "unclear": _GREY}
    short = dict(zip(names, _short_names(comparison), strict=True))
    against = [(f"vs {short[mix.name]}", verdict) for mix, verdict in best.against]
    picture = Picture(_bars(against, "the other", short[best.mix.name], colours))
    picture.small_title = f"{short[best.mix.name]} minus each of the others over time. {_BANDS}"
    leader = names.index(best.mix.name)
    for mix, verdict in best.against:
        other = names.index(mix.name)
        ranges = []
        for point in range(len(x)):
            gap = panel.difference(other, leader, [point]).as_far_as_known()
            margin = gap.margin(ERROR_RATE / 2)
            ends = replace(verdict, low=gap.value - margin, high=gap.value + margin)
            ranges.append(Range(gap.value, *interval(ends)))
        line = Line(x, ranges, colours[verdict.verdict])
        picture.small.append(Lines(f"vs {short[mix.name]}", [line]))
    return picture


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


def _bars(
    named: Sequence[tuple[str, Verdict]], a: str, b: str, colours: dict[str, str]
) -> list[Bars | Lines]:
    """The differences, and beside them those net of the control."""
    info = key_info(named[0][1].key)
    sides = (b, a) if info.lower_is_better else (a, b)
    bars, nets = [], []
    for label, verdict in named:
        if 1 < verdict.possible_tasks > verdict.tasks and label == verdict.key:
            label += f"\n{verdict.tasks} of {verdict.possible_tasks} tasks"
        text = fine(verdict.key, verdict.difference, "+")
        found = Range(verdict.difference, *interval(verdict))
        bars.append(Bar(label, found, text, colours[verdict.verdict]))
        if verdict.net and (net := _net(verdict)):
            nets.append(Bar(label, net, f"{net.value:+.1f}%", colours[verdict.net.verdict]))
    unit = info.unit.replace("%", "points of accuracy")
    panels: list[Bars | Lines] = [Bars(f"Difference in {unit or info.name}", bars, sides)]
    return panels + [Bars("Net of the control, in %", nets, sides)] * bool(nets)


def _net(verdict: Verdict) -> Range | None:
    net = verdict.net
    if not net or net.control == verdict.key or not (found := net_range(net)):
        return None
    return Range(*(100 * min(number, net_reach(found[0])) for number in found))


def of_run(curve: Curve, key: str, forecasts: Callable[[str], Forecast | None]) -> Picture:
    latest, unit = curve.evaluations[-1], key_info(key).unit
    names = [name for name in featured_keys(latest.scores) if key_info(name).unit == unit]
    keys = distinct_keys(names, key, lambda name: parts_of(name, [latest]))
    if len(curve.evaluations) < 2:
        ranges = {name: _score(latest, name) for name in keys}
        bars = [Bar(k, r, key_info(k).format(r.value), COLOURS[0]) for k, r in ranges.items()]
        return Picture([Bars(f"Scores in {unit or key} ({direction(key)})", bars)])
    first, *others = (_run_lines(curve, name, forecasts(name)) for name in keys)
    first.title += f" ({direction(key)})"
    if forecast := forecasts(key):
        band = "and its 95% interval"
        if forecast.decay_unknown:
            band = "before any gain from the decay"
        first.title += f"; dashed: the forecast, {band}"
    training = curve.run.last_training()
    if training and (rule := training.settings.get("early_stop", {})).get("key") == key:
        first.target = rule.get("target")
    moving = [lines for lines in others if len({r.value for r in lines.lines[0].ranges}) > 1]
    return Picture([first], moving)


def _run_lines(curve: Curve, key: str, forecast: Forecast | None) -> Lines:
    scored = [evaluation for evaluation in curve.evaluations if key in evaluation.scores]
    if not forecast:
        line = Line([e.step for e in scored], [_score(e, key) for e in scored], COLOURS[0])
        return Lines(key, [line], is_difference=False)
    # The first few scores are far worse, and would flatten the rest.
    scored = [e for e in scored if e.step >= forecast.fitted_steps[0] / 2]
    seen = [Range(*[e.scores[key].value] * 3) for e in scored]
    path = [forecast.at(scored[-1].step), *forecast.path(20)]
    limits = {0: -math.inf, forecast.history.ceiling: math.inf} if forecast.decay_unknown else {}
    ahead = [Range(p.value, limits.get(p.low, p.low), limits.get(p.high, p.high)) for p in path]
    lines = [Line([e.step for e in scored], seen, COLOURS[0])]
    lines.append(Line([p.step for p in path], ahead, COLOURS[1], "--"))
    return Lines(key, lines, is_difference=False)


def _score(evaluation: Evaluation, key: str) -> Range:
    score = evaluation.scores[key]
    low, high = (score.value if end is None else end for end in (score.low, score.high))
    return Range(score.value, low, high)


def render(picture: Picture, kind: str, width: float, answer: Answer | None = None) -> bytes:
    """As "png" or "svg". With an `answer`, that is its title."""
    from matplotlib import style
    from matplotlib.figure import Figure

    across = min(len(picture.main), 2 if width == WIDE else 1)
    small_across = min(len(picture.small), 6 if width == WIDE else 2)
    heights = {"main": math.ceil(len(picture.main) / across) * max(map(_height, picture.main))}
    if picture.small:
        heights["small"] = (0.45 if width == WIDE else 0.75) + 1.4 * math.ceil(
            len(picture.small) / small_across
        )
    if answer:
        headline = textwrap.wrap(answer.headline, int(8.6 * width))
        lines = [part for line in answer.lines for part in textwrap.wrap(line, int(14.5 * width))]
        heights = {"answer": 0.25 + 0.24 * len(headline) + 0.17 * len(lines)} | heights
    file = io.BytesIO()
    # The salt keeps the ids of two pictures on one page apart.
    with (
        style.context(["default", _STYLE, {"svg.hashsalt": str(width)}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, sum(heights.values())), layout="constrained")
        ratios = list(heights.values())
        parts = figure.subfigures(len(ratios), height_ratios=ratios, squeeze=False).flat
        part = dict(zip(heights, parts, strict=True))
        if answer:
            top = part["answer"]
            top.text(0.01, 0.92, "\n".join(headline), size=13, weight="bold", va="top")
            top.text(0.01, 0.08, "\n".join(lines), color="#444", va="bottom", linespacing=1.35)
        _draw_grid(part["main"], picture.main, across, picture.axis)
        if picture.small:
            title = textwrap.fill(picture.small_title, int(13.5 * width))
            part["small"].suptitle(title, x=0.01, ha="left", size=9.5, color="#444")
            _draw_grid(part["small"], picture.small, small_across, picture.axis)
        figure.savefig(file, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else {})
    return file.getvalue()


def _height(panel: Bars | Lines) -> float:
    return 0.95 + 0.38 * len(panel.bars) if isinstance(panel, Bars) else 2.9


def _draw_grid(figure: Any, panels: Sequence[Bars | Lines], across: int, axis: str) -> None:
    grid = figure.add_gridspec(math.ceil(len(panels) / across), across)
    first = None
    for panel, cell in zip(panels, grid, strict=False):
        shares = isinstance(panel, Lines) and panel.is_difference and not panel.own_scale
        axes = figure.add_subplot(cell, sharey=first if shares else None)
        first = first or axes
        inches = figure.bbox.width / figure.dpi / across
        title = panel.title if " " in panel.title else _broken(panel.title)
        axes.set_title(textwrap.fill(title, int(11 * inches)) if " " in title else title)
        if isinstance(panel, Bars):
            _draw_bars(axes, panel, inches)
            axes.set_ylim(max(len(p.bars) for p in panels if isinstance(p, Bars)) - 0.6, -0.8)
        else:
            _draw_lines(axes, panel, axis, inches)


def _draw_bars(axes: Any, panel: Bars, inches: float) -> None:
    for row, (_, (value, low, high), text, colour) in enumerate(panel.bars):
        axes.plot([low, high], [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
        axes.plot(value, row, "o", color=colour)
        text += " (unclear)" * (colour == _GREY)
        place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
        paper = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
        axes.annotate(text, (value, row), color=colour, size=8.5, bbox=paper, **place)
    axes.set_yticks(range(len(panel.bars)), [_cut(_broken(bar.label), 24) for bar in panel.bars])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
    if panel.sides:
        reach = 1.05 * max(abs(end) for bar in panel.bars for end in bar.range) or 1
        axes.set_xlim(-reach, reach)
        axes.axvline(0, color="#444", linewidth=0.8, zorder=0)
        letters = int(6 * (inches - 1.3))
        left, right = (_cut(name, letters) for name in panel.sides)
        for text, side, x in ((f"← {left}", "right", 0.48), (f"{right} →", "left", 0.52)):
            place = {"xytext": (0, -18), "textcoords": "offset points", "va": "top", "ha": side}
            text += "\nis better"
            axes.annotate(text, (x, 0), xycoords="axes fraction", size=8.5, **place)


def _draw_lines(axes: Any, panel: Lines, axis: str, inches: float) -> None:
    from matplotlib.ticker import EngFormatter

    for x, ranges, colour, dashes in panel.lines:
        values, lows, highs = zip(*ranges, strict=True)
        axes.plot(x, values, dashes, color=colour, linewidth=1.5)
        axes.update_datalim([(x[0], end) for end in (*lows, *highs) if math.isfinite(end)])
    if panel.is_difference:
        axes.axhline(0, color="#444", linewidth=0.8, zorder=0)
    if panel.target is not None:
        axes.axhline(panel.target, color="#444", linewidth=0.8, linestyle=":")
        label, place = f"target {panel.target:g}", ("axes fraction", "data")
        axes.annotate(label, (0.01, panel.target), xycoords=place, va="bottom", color="#444")
    for x, ranges, colour, _ in panel.lines:
        if np.isinf(ranges).any():  # an open interval runs to the edge
            axes.autoscale_view()
            ranges = np.clip(ranges, *axes.set_ylim(axes.get_ylim())).tolist()
        _, lows, highs = zip(*ranges, strict=True)
        axes.fill_between(x, lows, highs, color=colour, alpha=0.18, linewidth=0)
    axes.set_xlabel(axis, color="#444", labelpad=1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="x", nbins=3 if inches < 3 else 8, integer=True)
    axes.locator_params(axis="y", nbins=4 if inches < 3.5 else 7)


def _broken(key: str) -> str:
    return key.replace("/", "/\n", 1) if len(key) > 16 else key


def _cut(text: str, letters: int) -> str:
    """Keeps both ends of a long line, since runs' names often differ at either."""
    half = letters // 2
    lines = text.split("\n")
    return "\n".join(x if len(x) <= letters else f"{x[: half - 1]}…{x[-half:]}" for x in lines)
