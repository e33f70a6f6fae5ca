"""Loss and learning rate, as training logged them. A line is in the format of its attempt."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from aptbench_callback.store.lineage import Lineage
from aptbench_callback.store.run_folder import RunFolder


class LogRow(BaseModel):
    step: int
    tokens: int | None = None
    loss: float | None = None
    learning_rate: float | None = None


def append_log(run: RunFolder, attempt: int, rows: Sequence[LogRow]) -> None:
    with _file(run, attempt).open("a", encoding="utf-8") as file:
        file.writelines(row.model_dump_json(exclude_none=True) + "\n" for row in rows)


def read_log(run: RunFolder) -> list[LogRow]:
    """The steps that led to the run's present weights."""
    attempts, rows = run.attempts(), {}
    lineage = Lineage(attempts)
    for attempt in attempts:
        if (path := _file(run, attempt.number)).is_file():
            for line in path.read_bytes().splitlines():
                with suppress(ValidationError):  # a killed job leaves half a line
                    row = LogRow.model_validate_json(line)
                    if not lineage.rolled_back(attempt.number, row.step):
                        rows[row.step] = row
    return [rows[step] for step in sorted(rows)]


def _file(run: RunFolder, attempt: int) -> Path:
    return run.model_folder(attempt).with_name("log.jsonl")
