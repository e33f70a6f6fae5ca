"""How the commands print: tables and progress for people, JSON Lines for programs."""

import json
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from datetime import timedelta
from time import monotonic
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.progress import BarColumn, Progress
from rich.table import Table
from rich.text import Text

from aptbench_callback.base.log import logger

# Items and model output could hold escape sequences that a terminal would obey.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30
WIDTH = 100


def only_ours_on_stdout() -> AbstractContextManager[Any]:
    return redirect_stdout(sys.stderr)


@contextmanager
def progress_bar(doing: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Takes the units done and known so far. Without a terminal, it logs a line now and then."""
    console = Console(stderr=True)
    columns = (doing, BarColumn(), "{task.description}")
    bar = Progress(*columns, console=console, transient=True)
    line = bar.add_task("")
    started = logged = last = longest_gap = 0.0
    pace = math.inf
    first_done = 0
    first_total: int | None = None

    def show(done: int, total: int) -> None:
        nonlocal started, logged, last, longest_gap, pace, first_done, first_total
        now = monotonic()
        if first_total is None:  # loading is over, and says nothing of the pace
            started, logged, last, first_done, first_total = now, now, now, done, total
        # Work is reported in bursts, so the pace is true only at the end of one.
        longest_gap, last = max(longest_gap, now - last), now
        pace = min(pace, (now - started) / (done - first_done)) if done > first_done else pace
        text = f"{done:,} of {total:,} {unit}"
        if first_done < done < total and now - started > 1.5 * longest_gap:
            left = timedelta(seconds=round(pace * (total - done)))
            text += f", {'about' if total == first_total else 'at least'} {left} left"
        if console.is_terminal:
            bar.update(line, completed=done, total=total, description=text)
            bar.start()
        elif now - logged >= _SECONDS_BETWEEN_LINES:
            logged = now
            logger.info(f"{doing}: {text}.")

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def print_json(line: dict[str, Any]) -> None:
    print(json.dumps(line), flush=True)


def print_text(text: str) -> None:
    print(_harmless(text), flush=True)


def print_paragraphs(paragraphs: Sequence[str]) -> None:
    """Wrapped between words, so that paths and keys stay whole."""
    wrapper = textwrap.TextWrapper(_width(), break_long_words=False, break_on_hyphens=False)
    print_text("\n".join(map(wrapper.fill, paragraphs)))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(_Cell(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_Cell, row))
    console = Console(width=_width())
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(map(str.rstrip, drawn.get().splitlines())), flush=True)


class _Cell:
    """Wraps between words. A name that is too long for its column breaks after a /, _ or -."""

    def __init__(self, text: str) -> None:
        self._text = _harmless(text)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, Text(self._text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        start = f".{{0,{options.max_width - 1}}}"
        line = re.compile(rf"{start}.$|{start}/|{start}(?<=\w)[_-]|{start}.")
        yield Text(re.sub("[!-~]+", lambda word: "\n".join(line.findall(word[0])), self._text))


def _width() -> int:
    return min(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH


def _harmless(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
