"""Loss and scores over training, with a colour for each mix and a line for each seed."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from plotly import graph_objects as go

from aptbench_callback.reports.page import COLOURS, figure, label
from aptbench_callback.reports.verdicts import direction, distinct_keys
from aptbench_callback.stats.curves import Curve, Mix, parts_of
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.training_log import LogRow, read_log
from aptbench_callback.suites.registry import featured_keys

_MOST_LOSS_POINTS = 1000


def curve_charts(
    mixes: Sequence[Mix], axis: str, primary: str
) -> tuple[list[go.Figure], list[str]]:
    """The charts, and the keys that get none because they are flat or at chance."""
    lines = [
        (mix.name, colour, curve)
        for mix, colour in zip(mixes, cycle(COLOURS), strict=False)
        for curve in mix.seeds
    ]
    if all(len(curve.evaluations) < 2 for *_, curve in lines):
        return [], []
    evaluations = [evaluation for *_, curve in lines for evaluation in curve.evaluations]
    names = featured_keys(key for evaluation in evaluations for key in evaluation.scores)
    charts, empty = [], []
    for key in distinct_keys(names, primary, lambda name: parts_of(name, evaluations)):
        scores = [evaluation.scores[key] for evaluation in evaluations if key in evaluation.scores]
        if len({s.value for s in scores}) < 2 or all(s.above_chance is False for s in scores):
            empty.append(key)
        else:
            traces = [trace for line in lines for trace in _score(*line, axis, key)]
            charts.append(figure(f"{key} ({direction(key)})", axis, traces))
    if losses := [trace for line in lines for trace in _loss(*line, axis)]:
        title = "training loss" + " (not comparable between mixes)" * (len(mixes) > 1)
        charts.append(figure(title, axis, losses))
    return charts, empty


def _loss(name: str, colour: str, curve: Curve, axis: str) -> Iterator[Any]:
    rows = [row for row in read_log(curve.run) if None not in (row.loss, _x(row, axis))]
    if len(rows) > 1:
        points = np.array([(_x(row, axis), row.loss) for row in rows])
        parts = np.array_split(points, min(len(rows), _MOST_LOSS_POINTS))
        x, y = np.array([part.mean(axis=0) for part in parts]).T.tolist()
        line = {"color": colour, "width": 1.5}
        yield go.Scatter(x=x, y=y, name=label(name), mode="lines", line=line)


def _score(name: str, colour: str, curve: Curve, axis: str, key: str) -> Iterator[Any]:
    points = [(_x(e, axis), e.scores[key]) for e in curve.evaluations if key in e.scores]
    if not points:
        return
    x, scores = [x for x, _ in points], [score for _, score in points]
    quiet = {"mode": "lines", "hoverinfo": "skip"}
    if banded := [(x, score) for x, score in points if score.low is not None]:
        outline = [(x, s.low) for x, s in banded] + [(x, s.high) for x, s in reversed(banded)]
        yield go.Scatter(
            x=[x for x, _ in outline],
            y=[y for _, y in outline],
            fill="toself",
            fillcolor=colour,
            opacity=0.1,
            line={"width": 6 if len(banded) == 1 else 0, "color": colour},
            **quiet,
        )
    if scores[-1].chance is not None:
        dotted = {"color": "#888", "dash": "dot", "width": 1}
        yield go.Scatter(x=x, y=[score.chance for score in scores], line=dotted, **quiet)
    yield go.Scatter(
        x=x,
        y=[score.value for score in scores],
        name=label(name),
        mode="lines+markers",
        line={"color": colour, "width": 1.5},
        marker={"size": 4},
    )


def _x(point: Evaluation | LogRow, axis: str) -> int | None:
    return point.tokens if axis == "tokens" else point.step
