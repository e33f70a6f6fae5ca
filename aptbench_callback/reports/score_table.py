"""Reads a table of scores, a row for each model, as people save one."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text

_SEPARATORS = ",;\t|"
_NO_SCORE = {"", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null"}
_SUMS = {"total", "grand total", "sum", "average", "avg", "mean", "median"}
_LINES_ABOVE_THE_HEADER = 50


@dataclass(frozen=True)
class ScoreTable:
    models: dict[str, dict[str, float]]  # the scores that each has, by column
    faults: dict[str, str]  # for a column that is not all numbers, the first cell that is none
    sums: list[str]  # rows that sum up the others


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read_scores(path: Path) -> ScoreTable:
    text = read_text(path, limit_mib=16)
    try:
        separator, rows = _from_the_header(path, text)
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}.") from error
    (header_line, headings), *body = rows
    columns = [column_name(heading) for heading in headings]
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise UsageError(f"{path}, line {header_line}: two columns are named {repeated[0]}.")
    table = ScoreTable({}, {}, [])
    everything = [cell.strip() for _, cells in body for cell in cells]
    decimal_commas = any(re.fullmatch(r"-?\d+,\d\d?%?", cell) for cell in everything)
    in_percent = {c for _, cells in body for c, x in zip(columns, cells, strict=False) if "%" in x}
    for line, cells in body:
        where, row = f"{path}, line {line}", dict(zip(columns, cells, strict=False))
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise UsageError(
                f"{where}: {len(cells)} cells under {len(columns)} headings. "
                f"Quote any cell that holds {separator!r}."
            )
        name = " ".join(row.pop("model", "").split())
        if cells == headings or not any(cell.strip() for cell in row.values()):
            continue  # a repeated header, a subheading or a footnote
        if name.lower().rstrip(".:") in _SUMS:
            table.sums.append(name)
            continue
        if not name or name in table.models:
            raise UsageError(f"{where}: {f'{name} is there twice' if name else 'no model name'}.")
        table.models[name] = scores = {}
        for column, cell in row.items():
            if column and cell.strip().lower() not in _NO_SCORE:
                try:
                    scores[column] = _number(cell, decimal_commas, column in in_percent)
                except ValueError as error:
                    table.faults.setdefault(column, f"{where}: {cell!r} under {column} {error}.")
    if not table.models:
        raise UsageError(f"{path} holds no scores below its header.")
    for scores in table.models.values():
        for column in table.faults:
            scores.pop(column, None)
    return table


def _from_the_header(path: Path, text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [(reader.line_num, cells) for cells in reader]
        for index, (_, cells) in enumerate(rows[:_LINES_ABOVE_THE_HEADER]):
            names = [name for cell in cells if (name := column_name(cell))]
            if "model" in names and len(names) > 1:
                return separator, rows[index:]
    raise UsageError(f"{path} has no header with a column named model, and others beside it.")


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
