"""Reads CSV files of scores, as people save them."""

import csv
import io
import math
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text

_SEPARATORS = ",;\t|"
_NO_SCORE = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null"}
SUMS = {"total", "grand total", "sum", "average", "avg", "mean", "median"}
_LINES_ABOVE_THE_HEADER = 50
_DECIMAL_COMMA = re.compile(r"-?(?:\d+,(?:\d\d?|\d{4,})|0,\d+)%?")


def column_name(text: str) -> str:
    """Keeps the " - " that W&B puts between a run's name and a key."""
    return " - ".join(re.sub(r"[\s-]+", "_", part) for part in text.strip().lower().split(" - "))


class CsvTable:
    """The header is the first row with a column that `is_known`, and others beside it."""

    def __init__(self, path: Path, is_known: Callable[[str], object], wanted: str) -> None:
        self.path, lines = path, read_text(path, limit_mib=256).split("\n")
        if cut := next((n for n, line in enumerate(lines, start=1) if "\0" in line), None):
            raise UsageError(f"{self.where(cut)}: not text, as it holds NUL. Save it as UTF-8.")
        try:
            separator, start, headings = _header(path, lines, is_known, wanted)
            cells = _parse(lines, start, separator, len(headings))
        except (csv.Error, pd.errors.ParserError) as error:
            reason = str(error).rpartition("error: ")[2].strip()
            raise UsageError(
                f"{path} is not a CSV table: {reason}. Put quotes around any cell that holds the "
                "separator."
            ) from error
        self.columns = columns = [column_name(heading) for heading in headings]
        self.headings = dict(zip(columns, map(str.strip, headings), strict=True))
        if repeated := [name for name in columns if name and columns.count(name) > 1]:
            raise UsageError(f"{path}, line {start + 1}: two columns are named {repeated[0]}.")
        cells.columns, cells.index = columns, cells.index + start + 1
        is_header = (cells == cells.iloc[0]).all(axis=1)
        self.cells = cells.loc[~is_header, cells.columns != ""]  # text, by line and column
        self._decimal_commas = any(map(_DECIMAL_COMMA.fullmatch, self.cells.to_numpy().flat))

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def numbers(self, column: str, lines: pd.Index | None = None) -> pd.Series:
        """By line, where the column has one."""
        cells, found = self.cells[column], {}
        in_percent = cells.str.contains("%").any()
        cells = cells if lines is None else cells[lines]
        for line, cell in cells[~cells.str.lower().isin(_NO_SCORE)].items():
            try:
                found[line] = _number(cell, self._decimal_commas, in_percent)
            except ValueError as error:
                raise UsageError(f"{self.where(line)}: {cell!r} under {column} {error}.") from error
        return pd.Series(found, dtype=float)


class ScoreTable(NamedTuple):
    models: dict[str, dict[str, float]]  # the scores that each has, by column
    faults: dict[str, str]  # for a column that is not all numbers, the first cell that is none
    sums: list[str]  # rows that sum up the others


def read_scores(path: Path) -> ScoreTable:
    """A row for each model."""
    file = CsvTable(path, lambda name: name == "model", "model")
    table, cells = ScoreTable({}, {}, []), file.cells.drop(columns="model")
    has_scores = (cells != "").any(axis=1)  # unlike a subheading or a footnote
    names = {}
    for line, cell in file.cells["model"][has_scores].items():
        name = " ".join(cell.split())
        if name.lower().rstrip(".:") in SUMS:
            table.sums.append(name)
        elif not name or name in table.models:
            fault = f"{name} is there twice" if name else "no model name"
            raise UsageError(f"{file.where(line)}: {fault}.")
        else:
            names[line], table.models[name] = name, {}
    if not names:
        raise UsageError(f"{path} holds no scores below its header.")
    for column in cells:
        try:
            for line, value in file.numbers(column, pd.Index(names)).items():
                table.models[names[line]][column] = value
        except UsageError as error:
            table.faults[column] = str(error)
    return table


def listed(columns: list[str]) -> str:
    """For a message, without the minimum and maximum that W&B adds to each column."""
    names = [name[:80] for name in columns if name and "__" not in name]
    return ", ".join(names[:60]) + (f" and {len(names) - 60} more" if len(names) > 60 else "")


def _header(
    path: Path, lines: list[str], is_known: Callable[[str], object], wanted: str
) -> tuple[str, int, list[str]]:
    """The separator, the header's place among the lines, and its cells."""
    widest: list[str] = []
    for separator in _SEPARATORS:
        reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
        for cells in islice(reader, _LINES_ABOVE_THE_HEADER):
            names = [name for cell in cells if (name := column_name(cell))]
            if len(names) > 1 and any(map(is_known, names)):
                return separator, start, cells
            widest, start = max(widest, names, key=len), reader.line_num
    has = f" It has {listed(widest)}." if widest else ""
    raise UsageError(f"{path} has no header with a column named {wanted}, and others.{has}")


def _parse(lines: list[str], start: int, separator: str, width: int) -> pd.DataFrame:
    """Empty lines stand in for a title, so that pandas names the right line in an error."""
    text = "\n" * start + "\n".join(line.rstrip(f"{separator} ") for line in lines[start:])
    cells = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        skiprows=start,
        names=range(width),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return cells.apply(lambda column: column.str.strip())


def _number(cell: str, decimal_commas: bool, in_percent: bool) -> float:
    text = cell.strip().removesuffix("%").strip().replace("−", "-")
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}[{'.' if decimal_commas else ','}]\d{{3}}", text):
        raise ValueError("could be thousands or a decimal. Write 1000 or 1.0")
    try:
        value = float(text if "." in text else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("is not a number. Leave the cell empty where there is no score")
    if in_percent and "%" not in cell and 0 < value < 1:
        raise ValueError("could be a fraction or a percentage, as others there have a % sign")
    return value
