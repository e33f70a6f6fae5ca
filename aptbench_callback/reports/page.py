"""Self-contained HTML pages. The templates escape every value, so text stays text."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.reports.charts import inline_svg


def write_page(path: Path, template: str, **values: Any) -> None:
    require_suffix(path, ".html")
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["chart"] = inline_svg
    page = environment.get_template(template).render(**values)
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
