"""Which runs succeeded."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import read_text
from aptbench_callback.trajectories import common, tables
from aptbench_callback.trajectories.trajectory import Trajectory

UNKNOWN = "the outcome is unknown"
FAILURES = _LISTED_FAILURE, _RECORDED_FAILURE, _NOT_LISTED = (
    "--outcomes says that the run failed",
    "the file says that the run failed",
    "--outcomes does not list the run",
)
_SUFFIXES = re.compile(r"(\.(json|jsonl|ndjson|parquet|traj|trajectory|cont-\d+))+$", re.IGNORECASE)
_FAILED_LISTS = ("unresolved_ids", "error_ids", "empty_patch_ids", "completed_ids", "submitted_ids")
_VERDICT = re.compile(r"true|false|(un)?resolved|failed|yes|no|[01]", re.IGNORECASE)
# No id has these, and every JSON report does, whatever is written around it.
_JSON_SIGNS = re.compile(r"""^\s*(?:[\[\]{}]|```)|["']\s*:|[\[{]\s*(?:["']|$)""")
_FAILED_HEADING = re.compile(
    r"[\W_]*(?:un(?:re)?solved|not[ _](?:re)?solved|fail(?:ed|ures)|errors?)"
    r"(?:[ _](?:ids|runs|instances))?(?:\s*:.*|\s*\(\d+\))?\W*",
    re.IGNORECASE,
)
_FORMS = "Give a SWE-bench report, or the ids of the successful runs, one to a line."


class Outcomes:
    def __init__(self, paths: Sequence[Path], assume_successful: bool) -> None:
        self._assume = assume_successful
        self._verdicts: dict[str, bool] = {}
        self._lists_successes = False
        self.files, self.matched = paths, Counter[str]()  # runs, by id
        for path in paths:
            for id_, success in self._read(path):
                name = id_.strip().casefold()
                self._verdicts[name] = success and self._verdicts.get(name, True)

    def objection(self, run: Trajectory, file: Path) -> str | None:
        """Why the run cannot give items, if it cannot."""
        names = (name.casefold() for name in _names(run, file.absolute()))
        if listed := next((name for name in names if name in self._verdicts), None):
            self.matched[listed] += 1
            if not self._verdicts[listed]:
                return _LISTED_FAILURE
        if run.success is False:  # even if it is listed: that may be another try at its task
            return _RECORDED_FAILURE
        if listed or run.success:
            return None
        if self._lists_successes:
            return _NOT_LISTED
        return None if self._assume else UNKNOWN

    def _read(self, path: Path) -> Iterator[tuple[str, bool]]:
        content = _content(path)
        if _are_ids(content):
            self._lists_successes = True
            yield from ((str(id_), True) for id_ in content)
        elif (verdicts := _report(content)) is not None:
            self._lists_successes |= all(verdicts.values())
            yield from verdicts.items()
        else:
            raise UsageError(f"--outcomes: {path} names no resolved runs. {_FORMS}")


def _content(path: Path) -> Any:
    if tables.is_parquet(path):
        return list(tables.parquet_rows(path, ["instance_id", "resolved"])) or [{}]
    text = read_text(path, limit_mib=256)
    if not text.strip():
        raise UsageError(f"--outcomes: {path} is empty. {_FORMS}")
    try:
        return _json(text.strip()) if text.lstrip()[0] in "[{" else _listed_ids(text, path)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"--outcomes: {path} is not JSON ({error}). {_FORMS}") from error


def _json(text: str) -> Any:
    """One value, or a list of the records of JSON Lines."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if all(line.startswith("{") and '"instance_id"' in line for line in lines):
        return [json.loads(line) for line in lines]
    return json.loads(text)


def _listed_ids(text: str, path: Path) -> list[str]:
    """Every id counts as a success, so nothing that may list failures passes for such a list."""
    for number, line in enumerate(text.split("\n"), start=1):
        if _JSON_SIGNS.search(line) and not line.lstrip().startswith("#"):
            raise UsageError(
                f"--outcomes: {path} looks like JSON at line {number}, but is not JSON. "
                "Remove any comment, title or code fence around it."
            )
        if _FAILED_HEADING.fullmatch(line):
            raise UsageError(f"--outcomes: {path}, line {number} lists failed runs. {_FORMS}")
    lines = {
        number: [cell.strip("\"' ") for cell in re.split(r"[,;\t]", line) if cell.strip("\"' ")]
        for number, line in enumerate(text.split("\n"), start=1)
        if not line.lstrip().startswith("#")
    }
    rows = {number: cells for number, cells in lines.items() if cells}
    # A second column may say that the run failed, which must not pass for a success.
    for number, cells in rows.items():
        if len(cells) > 1 and (len(rows) > 1 or _VERDICT.fullmatch(cells[1])):
            raise UsageError(f"--outcomes: {path}, line {number} has several columns. {_FORMS}")
    return [cell for cells in rows.values() for cell in cells]


def _are_ids(content: Any) -> TypeGuard[list[str | int]]:
    return isinstance(content, list) and all(isinstance(id_, str | int) for id_ in content)


def _report(content: Any) -> dict[str, bool] | None:
    """SWE-bench's summary of a run, a leaderboard's results, or the reports of instances."""
    if isinstance(content, list):
        failed_last = sorted(content, key=lambda record: _resolved(record) is not True)
        content = {common.text(common.within(r, "instance_id")): r for r in failed_last}
    if "" in content or isinstance(content.get("resolved"), bool):  # it names no instance
        return None
    if _are_ids(resolved := content.get("resolved_ids", content.get("resolved"))):
        lists = [content[name] for name in _FAILED_LISTS if _are_ids(content.get(name))]
        tried = {str(id_): False for ids in lists for id_ in ids}
        return tried | dict.fromkeys(map(str, resolved), True)
    verdicts: dict[str, Any] = {
        k: _resolved(v) if isinstance(v, dict) else v for k, v in content.items()
    }
    return verdicts if verdicts and all(isinstance(v, bool) for v in verdicts.values()) else None


def _resolved(record: Any) -> Any:
    value = common.within(record, "resolved")
    return bool(value) if value in (0, 1) else value


def _names(run: Trajectory, file: Path) -> list[str]:
    """Most specific first. Harbor keeps a run in TRIAL/agent/."""
    folder = file.parent.parent if file.parent.name == "agent" else file.parent
    return [n for n in (run.id, file.name, _SUFFIXES.sub("", file.name), folder.name) if n]
