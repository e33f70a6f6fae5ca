"""The file of items to leave out: `items audit` writes it, and the `exclude` setting names it."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, read_text
from aptbench_callback.items.item_sets import ItemSet
from aptbench_callback.items.tasks import Item, short_hash

_REMEDY = "Write it again with `aptbench items audit --write-exclude FILE`."


class TaskExclusions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    digest: str  # of all the task's rows, since a row number means nothing in other rows
    rows: dict[NonNegativeInt, list[str]]  # with the reasons


class Exclusions(Stored):
    model_config = ConfigDict(extra="forbid")

    format: int = 2  # adds `clusters`
    tasks: dict[str, TaskExclusions]
    runs: dict[str, list[str]] = Field(default_factory=dict)  # of `trajectories`, by their hash
    clusters: list[str] = Field(default_factory=list)  # by which records know those runs


def digest(rows: Sequence[Item]) -> str:
    return short_hash("".join(short_hash(json.dumps([row.values, row.gold])) for row in rows))


def read_exclusions(path: Path) -> Exclusions:
    try:
        return Exclusions.parse(json.loads(read_text(path, limit_mib=64)), path)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"exclude: {path} is not JSON ({error}). {_REMEDY}") from error


def excluded_rows(setting: str | None, items: ItemSet) -> dict[str, frozenset[int]]:
    """By the name of each chosen task. Refuses a file that was made for other items."""
    excluded = {task.name: frozenset[int]() for task in items.tasks}
    if setting is None or not items.tasks:
        return excluded
    path = Path(setting)
    listed = read_exclusions(path).tasks

    def other_items(cause: str) -> UsageError:
        return UsageError(f"exclude: {path} was made for other items: {cause}. {_REMEDY}")

    if unknown := sorted(set(listed) - {task.name for task in items.manifest.tasks}):
        raise other_items(f"these have no task {unknown[0]}")
    for task in items.tasks:
        if entry := listed.get(task.name):
            rows = items.rows(task)
            if entry.digest != digest(rows):
                raise other_items(f"the rows of {task.name} differ")
            if (last := max(entry.rows, default=0)) >= len(rows):
                raise other_items(f"{task.name} has no row {last}")
            excluded[task.name] = frozenset(entry.rows)
    return excluded
