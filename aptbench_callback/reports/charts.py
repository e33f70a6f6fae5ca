"""Draws charts: each alone for a page, where it has hover text, or several in one picture."""

import colorsys
import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from rich.cells import cell_len

from aptbench_callback.base.log import logger

GREY = "#767676"
# Okabe and Ito's, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MORE_COLOURS = ("#6a3d9a", "#8c564b", "#8f9a00")
MOST_BANDS = 2  # in one chart: more would blend into grey
_PICTURE_INCHES = 10
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#bbb",
    "axes.formatter.useoffset": False,
    "lines.solid_capstyle": "butt",  # or an interval would seem to reach further than it does
    "svg.fonttype": "none",
    "svg.hashsalt": "aptbench",
    "text.parse_math": False,  # a run's name may hold dollar signs
}
Hover = tuple[str, float, float | None, str]  # whose it is, its x and y, and its text


class Range(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


class Bar(NamedTuple):
    label: str
    range: Range
    text: str
    colour: str


class Bars(NamedTuple):
    """Values with their intervals, one above the other."""

    title: str
    bars: list[Bar]
    sides: tuple[str, str] | None = None  # who is better to the left and to the right of zero

    def draw(self, axes: Any) -> Iterator[Hover]:
        values, lows, highs = np.array([bar.range for bar in self.bars]).T
        left, right = -math.inf, math.inf
        if self.sides:  # the first bar sets the scale, so that a noisy one cannot
            ends = np.maximum(-lows, highs)
            right = 1.1 * np.minimum(ends, abs(values) + 2 * ends[0]).max() or 1
            axes.set_xlim(1.04 * (left := -right), 1.04 * right)
            axes.axvline(0, color="#444", linewidth=0.8, zorder=0)
            place = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
            first, second = map(_cut, self.sides)
            axes.annotate(f"← {first}\nis better", (0.48, 0), (0, -18), ha="right", **place)
            axes.annotate(f"{second} →\nis better", (0.52, 0), (0, -18), ha="left", **place)
        for row, (label, (value, low, high), text, colour) in enumerate(self.bars):
            axes.plot([max(low, left), min(high, right)], [row, row], color=colour, linewidth=2.5)
            axes.plot(value, row, "o", color=colour)
            axes.plot(left if low < left else math.nan, row, "<", color=colour)
            axes.plot(right if high > right else math.nan, row, ">", color=colour)
            place = {"textcoords": "offset points", "ha": "center"}
            paper = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            axes.annotate(text, (value, row), (0, 6), color=colour, bbox=paper, **place)
            edge = axes.get_yaxis_transform()  # not a tick's label, which `_find_fonts` cannot edit
            axes.text(-0.015, row, _cut(label), transform=edge, ha="right", va="center")
            yield label, value, row, f"{label}: {value:.4g} ({low:.4g} to {high:.4g})"
        axes.set_yticks([])
        axes.set_ylim(len(self.bars) - 0.6, -0.8)
        axes.spines["left"].set_visible(False)
        axes.locator_params(axis="x", nbins=4)


class Line(NamedTuple):
    name: str
    x: Sequence[float]
    ranges: Sequence[Range]
    colour: str
    style: str = "-"


class Lines(NamedTuple):
    title: str
    axis: str
    lines: list[Line]
    level: tuple[float, str] | None = None  # a horizontal line, and its label
    marks: Sequence[int] = ()  # where a score jumps

    def draw(self, axes: Any) -> Iterator[Hover]:
        from matplotlib.ticker import EngFormatter

        for name, x, ranges, colour, style in self.lines:
            axes.plot(x, [r.value for r in ranges], style, color=colour, linewidth=1.5)
            for at, (value, low, high) in zip(x, ranges, strict=True):
                interval = "" if math.isnan(low) else f" ({low:.4g} to {high:.4g})"
                yield name, at, None, f"{name}, {self.axis} {at:,.0f}: {value:.4g}{interval}"
        if self.level:
            height, label = self.level
            axes.axhline(height, color="#444", linewidth=0.8, linestyle=":" if label else "-")
            axes.annotate(label, (0.01, height), xycoords=("axes fraction", "data"), va="bottom")
        for at in self.marks:
            axes.axvline(at, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
            edge = axes.get_xaxis_transform()
            axes.text(at, 1, "jump\N{NO-BREAK SPACE}", transform=edge, ha="right", va="top")
        banded = self.lines if len(self.lines) <= MOST_BANDS else []
        axes.update_datalim([(own.x[0], end) for own in banded for r in own.ranges for end in r])
        axes.autoscale_view()
        limits = axes.set_ylim(axes.get_ylim())  # an open interval runs to the edge
        for line in banded:
            _, lows, highs = np.clip(line.ranges, *limits).T
            axes.fill_between(line.x, lows, highs, color=line.colour, alpha=0.15, linewidth=0)
        axes.set_xlabel(self.axis, color="#444", labelpad=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=4)


class Points(NamedTuple):
    title: str
    axes_names: tuple[str, str]
    points: list[tuple[str, float, float, str]]  # each with its name first, and its colour last
    x_scale: str = "linear"

    def draw(self, axes: Any) -> Iterator[Hover]:
        _, xs, ys, colours = zip(*self.points, strict=True)
        axes.scatter(xs, ys, color=colours)
        axes.set(xlabel=self.axes_names[0], ylabel=self.axes_names[1], xscale=self.x_scale)
        if self.x_scale == "log":
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelbottom=False)
        return ((name, x, y, f"{name}: {x:.4g}, {y:.4g}") for name, x, y, _ in self.points)


Chart = Bars | Lines | Points


def palette(count: int) -> list[str]:
    """No two are the same."""
    if count <= len(chosen := [*COLOURS, *_MORE_COLOURS]):
        return chosen[:count]
    shades = (colorsys.hls_to_rgb(0.6 + n / count, 0.3 + n % 2 / 4, 0.6) for n in range(count))
    return ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]


def inline_svg(chart: Chart, large: bool = False) -> Markup:
    """Matplotlib and Markup escape its text."""
    width, file = 4.6 if large else 3.5, io.StringIO()
    with _figure(width, height := _height(chart, large)) as figure:
        [(axes, hovers)] = _draw_grid(figure, [chart], 1, width)
        figure.savefig(file, format="svg", metadata={"Date": None})
    added = "".join(_hover_areas(hovers, axes, 72 * height))
    svg = file.getvalue()
    return Markup(svg[svg.index("<svg") :].replace("</svg>", f"{added}</svg>"))


def _hover_areas(hovers: list[Hover], axes: Any, height: float) -> Iterator[Markup]:
    """One text for all the lines there, so that none is mistaken for another."""
    places: dict[tuple[int, float | None], dict[str, str]] = {}
    for name, x, y, text in hovers:
        across, up = axes.transData.transform((x, y or 0))
        place = 2 * round(across / 2), None if y is None else round(height - up)
        places.setdefault(place, {})[name] = text
    area = Markup(
        '<rect class="hover" x="{}" y="{}" width="{}" height="{}"><title>{}</title></rect>'
    )
    places = dict(sorted(places.items(), key=lambda entry: entry[0][0]))
    xs = [x for x, _ in places]
    edges = [xs[0] - 6, *((left + right) / 2 for left, right in pairwise(xs)), xs[-1] + 6]
    for ((x, y), texts), (left, right) in zip(places.items(), pairwise(edges), strict=True):
        box = (left, 0, right - left, height) if y is None else (x - 6, y - 6, 12, 12)
        yield area.format(*box, "\n".join(texts.values()))


class Picture(NamedTuple):
    main: list[Chart]
    small: list[Chart]
    small_title: str = ""

    def render(self, kind: str, headline: str, paragraphs: Sequence[str]) -> bytes:
        """As "png" or "svg"."""
        title, lines = _wrap(headline, 86), _wrap("\n".join(paragraphs), 145)
        heights = [0.3 + 0.24 * len(title) + 0.17 * len(lines)]
        heights.append(max(_height(chart, large=True) for chart in self.main))
        heights.append(0.01 + bool(self.small) * 0.3 + 1.7 * math.ceil(len(self.small) / 5))
        with _figure(_PICTURE_INCHES, sum(heights)) as figure:
            top, middle, bottom = figure.subfigures(3, height_ratios=heights)
            top.text(0.01, 1 - 0.1 / heights[0], "\n".join(title), size=13, weight="bold", va="top")
            top.text(0.01, 0.03, "\n".join(lines), color="#444", va="bottom", linespacing=1.35)
            _draw_grid(middle, self.main, len(self.main), _PICTURE_INCHES)
            if self.small:
                bottom.suptitle(self.small_title, x=0.01, ha="left", size=9.5, color="#444")
                _draw_grid(bottom, self.small, min(len(self.small), 5), _PICTURE_INCHES)
            if kind == "png":
                _find_fonts(figure)
            metadata = {"Date": None} if kind == "svg" else {}
            figure.savefig(file := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
        return file.getvalue()


@contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a browser has fonts of its own
        yield Figure((width, height), dpi=72, layout="constrained")


def _find_fonts(figure: Any) -> None:
    """A name that no installed font can draw becomes a number, and not a row of boxes."""
    from matplotlib.font_manager import findfont, findSystemFonts, fontManager, get_font
    from matplotlib.text import Text

    texts, families = figure.findobj(Text), list[str]()
    missing = {letter for text in texts for letter in text.get_text()} - {"\n"}
    # Matplotlib's own list of fonts lacks those that were installed after it.
    for file in [findfont("DejaVu Sans"), *sorted(findSystemFonts())]:
        with suppress(OSError, RuntimeError):  # a font that it cannot use
            drawn = {letter for letter in missing if get_font(file).get_char_index(ord(letter))}
            if drawn and "Last" not in (family := get_font(file).family_name):  # it draws boxes
                fontManager.addfont(file)
                missing, families = missing - drawn, [*families, family]
    unknown, numbers = f"[{re.escape(''.join(missing))}]+", dict[str, str]()
    for text in texts:
        for word in re.findall(unknown, text.get_text()) if missing else []:
            number = numbers.setdefault(word, f"[{len(numbers) + 1}]")
            text.set_text(text.get_text().replace(word, number, 1))
        text.set_fontfamily(families)
    if numbers:
        listed = ", ".join(f"{number} for {word}" for word, number in numbers.items())
        logger.warning(
            f"The picture has {listed}. Install a font with these letters, or write an SVG."
        )


def _height(chart: Chart, large: bool) -> float:
    return 0.95 + 0.38 * len(chart.bars) if isinstance(chart, Bars) else 2.9 if large else 2.1


def _draw_grid(
    figure: Any, charts: Sequence[Chart], across: int, inches: float
) -> list[tuple[Any, list[Hover]]]:
    grid, drawn = figure.add_gridspec(math.ceil(len(charts) / across), across), []
    for chart, cell in zip(charts, grid, strict=False):
        axes = figure.add_subplot(cell)
        axes.set_title("\n".join(_wrap(chart.title, int(11 * inches / across))))
        drawn.append((axes, list(chart.draw(axes))))
    return drawn


def _wrap(text: str, width: int) -> list[str]:
    """A Chinese letter is as wide as two others."""
    return [
        line
        for part in filter(cell_len, text.split("\n"))
        for line in textwrap.wrap(part, width * len(part) // cell_len(part))
    ]


def _cut(text: str) -> str:
    """Keeps both ends of a long line, since runs' names often differ at either."""
    return "\n".join(x if len(x) <= 24 else f"{x[:11]}…{x[-12:]}" for x in text.split("\n"))
