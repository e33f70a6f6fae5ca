"""Self-contained HTML pages. The templates escape every value, so text stays text."""

import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly import graph_objects as go
from plotly.offline import get_plotlyjs

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically

# Okabe and Ito's, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def write_page(path: Path, template: str, **values: Any) -> None:
    require_suffix(path, ".html")
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["chart"] = _chart
    page = environment.get_template(template).render(plotly=Markup(get_plotlyjs()), **values)
    write_output(path, page.encode(errors="replace"))


def require_suffix(path: Path, *suffixes: str) -> str:
    """So that a slip overwrites no input."""
    if path.is_dir():
        raise UsageError(f"--output: {path} is a folder. Name a file, such as {path}/report.html.")
    if (suffix := re.sub(r"htm$", "html", path.suffix.lower())) not in suffixes:
        raise UsageError(f"--output: {path} must end in {' or '.join(suffixes)}.")
    return suffix


def write_output(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise UsageError(f"--output: cannot write {path}: {error.strerror}.") from error


def label(text: str) -> str:
    """Plotly reads tags in the text that it draws."""
    return escape(text, quote=False)


def figure(title: str, x: str, traces: Sequence[Any], y: str = "") -> go.Figure:
    layout = {
        "title": {"text": label(title), "font": {"size": 14}, "x": 0.03},
        "xaxis": {"title": {"text": label(x), "standoff": 4}, "gridcolor": "#eee"},
        "yaxis": {"title": {"text": label(y), "standoff": 4}, "gridcolor": "#eee"},
        "template": "none",
        "showlegend": False,
        "margin": {"l": 52, "r": 12, "t": 34, "b": 42},
        "height": 250,
    }
    return go.Figure(traces, layout)


def _chart(chart: go.Figure) -> Markup:
    config = {"displayModeBar": False, "responsive": True}
    return Markup(chart.to_html(full_html=False, include_plotlyjs=False, config=config))
