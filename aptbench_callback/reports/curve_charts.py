"""Loss and scores over training, with a colour for each mix and a line for each seed."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from plotly import graph_objects as go

from aptbench_callback.items.tasks import ABILITIES
from aptbench_callback.reports.page import COLOURS, figure, label
from aptbench_callback.stats.curves import Axis, Curve
from aptbench_callback.stats.mixes import Mix
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.training_log import LogRow, read_log
from aptbench_callback.suites.keys import BPB, LADDER, better_sign

_KEYS = (
    *(key + BPB for key in ABILITIES),
    *("overall", *ABILITIES),
    *("overall" + BPB, "control" + BPB, LADDER + BPB, LADDER),
)
_MOST_LOSS_POINTS = 1000


def curve_charts(mixes: Sequence[Mix], by: Axis, primary: str | None) -> list[go.Figure]:
    axis = "tokens" if by == "tokens" else "step"
    lines = [
        (mix.name, colour, curve)
        for mix, colour in zip(mixes, cycle(COLOURS), strict=False)
        for curve in mix.seeds
    ]
    charts = []
    if losses := [trace for line in lines for trace in _loss(*line, axis)]:
        charts.append(figure("training loss (not comparable between mixes)", axis, losses))
    for key in dict.fromkeys([*_KEYS, *([primary] if primary else [])]):
        if traces := [trace for line in lines for trace in _score(*line, axis, key)]:
            direction = "higher" if better_sign(key) > 0 else "lower"
            charts.append(figure(f"{key} ({direction} is better)", axis, traces))
    return charts


def _loss(name: str, colour: str, curve: Curve, axis: str) -> Iterator[Any]:
    rows = [row for row in read_log(curve.run) if None not in (row.loss, _x(row, axis))]
    if rows:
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
