"""The plots of `aptbench analyze`."""

from pathlib import Path

from plotly import graph_objects as go

from aptbench_callback.reports.analysis import YOURS, Analysis
from aptbench_callback.reports.correlations import pairs
from aptbench_callback.reports.models import SIZE, Scores
from aptbench_callback.reports.page import COLOURS, figure, label, write_page


def write_analysis(path: Path, analysis: Analysis) -> None:
    scores, against, findings = analysis.models.scores, analysis.against or "", analysis.findings
    downstream = [
        _scatter(scores, f.key, against, f"{f.key}: r = {f.downstream.pearson}")
        for f in findings
        if f.downstream
    ]
    sizes = [
        _scatter(scores, SIZE, f.key, f"{f.key}: r = {f.size.pearson}").update_xaxes(type="log")
        for f in findings
        if f.size
    ]
    sections = [
        ("Correlations", [analysis.correlation_table()] if downstream or sizes else [], []),
        (f"Against {against}", [], [_forest(analysis), *downstream] if downstream else []),
        ("Against size, in billions of parameters", [], sizes),
    ]
    if analysis.placed:
        chart = _scatter(analysis.placed, "swe", "dr", "Scores from arXiv:2510.24397, and yours")
        sections.append(("Among the paper's models", [analysis.placement_table()], [chart]))
    write_page(path, "analysis.html", title="analysis", lines=analysis.notes, sections=sections)


def _scatter(scores: Scores, x: str, y: str, title: str) -> go.Figure:
    points = pairs(scores, x, y)
    trace = go.Scatter(
        x=[x for x, _ in points.values()],
        y=[y for _, y in points.values()],
        hovertext=[*map(label, points)],
        mode="markers",
        marker={"size": 9, "color": [COLOURS[name.endswith(YOURS)] for name in points]},
    )
    return figure(title, x, [trace], y)


def _forest(analysis: Analysis) -> go.Figure:
    found = [(f, f.downstream.pearson) for f in reversed(analysis.findings) if f.downstream]
    trace = go.Scatter(
        x=[r.value for _, r in found],
        y=[label(finding.key) for finding, _ in found],
        error_x={
            "array": [r.high - r.value for _, r in found],
            "arrayminus": [r.value - r.low for _, r in found],
            "color": "#888",
            "thickness": 1,
            "width": 0,
        },
        mode="markers",
        marker={"color": [COLOURS[not finding.is_ours] for finding, _ in found]},
    )
    chart = figure("Pearson's r, with 95% intervals", "", [trace])
    chart.update_yaxes(type="category", automargin=True, dtick=1).update_xaxes(range=[-1.05, 1.05])
    return chart.update_layout(height=max(250, 70 + 15 * len(found)))
