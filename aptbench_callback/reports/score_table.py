"""Reads CSV files of scores, as people save them."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text

_SEPARATORS = ",;\t|"
_NO_SCORE = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null"}
_SUMS = {"total", "grand total", "sum", "average", "avg", "mean", "median"}
_LINES_ABOVE_THE_HEADER = 50


def column_name(text: str) -> str:
    """Keeps the " - " that W&B puts between a run's name and a key."""
    return " - ".join(re.sub(r"[\s-]+", "_", part) for part in text.strip().lower().split(" - "))


class CsvTable:
    """The header is the first row that has one of the `required` columns, and others beside it."""

    def __init__(self, path: Path, required: Collection[str], called: str) -> None:
        self.path = path
        try:
            found = _from_the_header(read_text(path, limit_mib=16), required)
        except csv.Error as error:
            raise UsageError(f"{path} is not a CSV file: {error}.") from error
        if not found:
            raise UsageError(f"{path} has no header with a column named {called}, and others.")
        self._separator, ((line, headings), *body) = found
        self._body = [(line, cells) for line, cells in body if cells != headings]
        self.columns = columns = [column_name(heading) for heading in headings]
        if repeated := [name for name in columns if name and columns.count(name) > 1]:
            raise UsageError(f"{path}, line {line}: two columns are named {repeated[0]}.")
        comma = re.compile(r"\s*-?(\d+,(\d\d?|\d{4,})|0,\d+)%?\s*")
        self._decimal_commas = any(comma.fullmatch(x) for _, cells in body for x in cells)
        self._in_percent = {
            c for _, cells in body for c, x in zip(columns, cells, strict=False) if "%" in x
        }

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each with its place, for messages."""
        for line, cells in self._body:
            where = f"{self.path}, line {line}"
            if any(cell.strip() for cell in cells[len(self.columns) :]):
                raise UsageError(
                    f"{where}: {len(cells)} cells under {len(self.columns)} headings. "
                    f"Quote any cell that holds {self._separator!r}."
                )
            yield where, dict(zip(self.columns, cells, strict=False))

    def number(self, where: str, row: dict[str, str], column: str) -> float | None:
        cell = row.get(column, "")
        if cell.strip().lower() in _NO_SCORE:
            return None
        try:
            return _number(cell, self._decimal_commas, column in self._in_percent)
        except ValueError as error:
            raise UsageError(f"{where}: {cell!r} under {column} {error}.") from error


@dataclass(frozen=True)
class ScoreTable:
    models: dict[str, dict[str, float]]  # the scores that each has, by column
    faults: dict[str, str]  # for a column that is not all numbers, the first cell that is none
    sums: list[str]  # rows that sum up the others


def read_scores(path: Path) -> ScoreTable:
    """A row for each model."""
    file, table = CsvTable(path, ["model"], "model"), ScoreTable({}, {}, [])
    for where, row in file.rows():
        name = " ".join(row.pop("model", "").split())
        if not any(cell.strip() for cell in row.values()):
            continue  # a subheading or a footnote
        if name.lower().rstrip(".:") in _SUMS:
            table.sums.append(name)
            continue
        if not name or name in table.models:
            raise UsageError(f"{where}: {f'{name} is there twice' if name else 'no model name'}.")
        table.models[name] = scores = {}
        for column in filter(None, row):
            try:
                if (value := file.number(where, row, column)) is not None:
                    scores[column] = value
            except UsageError as error:
                table.faults.setdefault(column, str(error))
    if not table.models:
        raise UsageError(f"{path} holds no scores below its header.")
    for scores in table.models.values():
        for column in table.faults:
            scores.pop(column, None)
    return table


def _from_the_header(
    text: str, required: Collection[str]
) -> tuple[str, list[tuple[int, list[str]]]] | None:
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, cells) for cells in reader]
        for index, (_, cells) in enumerate(rows[:_LINES_ABOVE_THE_HEADER]):
            names = [name for cell in cells if (name := column_name(cell))]
            if len(names) > 1 and any(name in required for name in names):
                return separator, rows[index:]
    return None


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
