"""From a file to its runs, whose format is recognised from their content."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import MIB, files_under, read_text
from aptbench_callback.base.log import logger
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories import (
    atif,
    common,
    messages,
    mini_swe_agent,
    openai_chat,
    openhands,
    openhands_v1,
    swe_agent,
    tables,
)
from aptbench_callback.trajectories.common import Record, within
from aptbench_callback.trajectories.trajectory import Trajectory

_READERS = (atif, swe_agent, openhands_v1, openhands, mini_swe_agent, openai_chat)
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".parquet")
_OPENS_RUNS = re.compile(rb'PAR1|(?:\xef\xbb\xbf)?[\s\[]*\{\s*"')
_RUN_FIELDS = {"messages", "history", "steps", "traj", "conversations", "contents", "trajectory"}
_SAID = (
    *("role", "content", "tool_calls", "function_call"),
    *("arguments", "output", "parts", "from", "value"),
)
_LIMIT_MIB = 256  # for one JSON value: a file of JSON Lines can be any size
_UNKNOWN = "not SWE-agent, mini-swe-agent, OpenHands, ATIF, tau-bench or chat messages"


@dataclass(frozen=True)
class Unreadable:
    cause: str


def find_files(paths: Sequence[Path], not_runs: Sequence[Path]) -> list[tuple[Path, str]]:
    """Each file that is named, and each folder's JSON and Parquet files, with their names there."""
    found: dict[Path, tuple[Path, str]] = {}
    others, ignored = {path.resolve() for path in not_runs}, []
    for path in paths:
        for file in files_under(path):
            real = file.resolve()
            if file == path:
                found.setdefault(real, (file, file.name))
            elif real in others:
                continue
            elif _may_hold_runs(file):
                found.setdefault(real, (file, file.relative_to(path).as_posix()))
            else:
                ignored.append(file)
    if not found:
        raise UsageError(
            f"{', '.join(map(str, paths))} holds no JSON, JSON Lines or Parquet files."
        )
    if ignored:
        logger.info(
            f"Files that are not JSON or Parquet are ignored: {len(ignored):,}, "
            f"such as {ignored[0]}."
        )
    return list(found.values())


def _may_hold_runs(file: Path) -> bool:
    if file.suffix.lower() in _SUFFIXES:
        return True
    try:
        with file.open("rb") as content:
            return bool(_OPENS_RUNS.match(content.read(256)))
    except OSError:
        return True  # so that reading it says why it failed


def read_runs(path: Path) -> Iterator[Trajectory | Unreadable]:
    """A bad record costs that record alone."""
    try:
        records = _records(path)
        first = list(islice(records, 2))
        outdated = _outdated_snapshots(path) if len(first) > 1 else set()
        if outdated:
            logger.info(f"{path}: {len(outdated):,} earlier copies of conversations are left out.")
        for number, (place, record) in enumerate(chain(first, records)):
            if number not in outdated:
                yield record if isinstance(record, Unreadable) else _read(place, record)
    except UsageError as error:
        yield Unreadable(str(error).removeprefix(str(path)).strip(",. "))
    except OSError as error:
        yield Unreadable(f"cannot be read: {error.strerror}")


def _read(place: str, saved: Any) -> Trajectory | Unreadable:
    if not isinstance(saved, dict):
        return Unreadable(place + _UNKNOWN)
    try:
        record = saved = tables.restored(saved)
        # mini-swe-agent's own files list the actions that it ran.
        if not str(record.get("trajectory_format")).startswith("mini-swe-agent"):
            record = messages.as_openai(record)
        for reader in _READERS:
            if reader.recognises(record):
                run: Trajectory = reader.read(record)
                run.id = run.id or common.recorded_id(record)
                run.success = common.recorded_outcome(record)
                run.task_id = common.recorded_task(record, run.instructions)
                run.record = saved
                return run
    except messages.UnreadCallsError as error:
        return Unreadable(f"{place}{error}")
    except KeyError as error:
        return Unreadable(f"{place}the field {error} is missing")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        return Unreadable(f"{place}a field is not as its format has it ({error})")
    if name := next((n for n in sorted(_RUN_FIELDS) if isinstance(saved.get(n), str)), None):
        return Unreadable(f"{place}`{name}` is a string that holds no JSON list")
    return Unreadable(place + _UNKNOWN)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Messages or events that stand alone, in a list or one to a line, are one run."""
    loose: list[Any] = []
    damaged = False
    for place, value in _values(path):
        damaged |= isinstance(value, Unreadable)
        value = within(value, "simulations") or value  # tau2-bench's results
        if _is_entry(value):
            loose.append(value)
        elif isinstance(value, list) and value and not any(map(_is_entry, value)):
            yield from ((f"{place}entry {n}: ", _as_record(v)) for n, v in enumerate(value, 1))
        else:
            yield place, _as_record(value)
    if loose and not damaged:  # with a line missing, results would meet the wrong actions
        yield "", _as_record(loose)


def _is_entry(value: Any) -> bool:
    if not isinstance(value, dict) or _RUN_FIELDS & set(value):
        return False
    is_event = str(value.get("kind")).endswith(("Event", "Observation", "Condensation"))
    fields = {"role", "from", "action", "observation"}
    return is_event or messages.is_item(value) or bool(fields & set(value))


def _as_record(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    is_chat = any(within(entry, "role") or within(entry, "from") for entry in value)
    return {"messages" if is_chat else "history": value}


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    if tables.is_parquet(path):
        yield from ((f"row {n}: ", row) for n, row in enumerate(tables.parquet_rows(path), 1))
        return
    lines = _lines(path)
    head = list(islice(lines, 2))
    if not head:
        raise UsageError("it is empty")
    if not any(isinstance(value, dict | list) for _, value in head) or _spans_lines(path, head):
        yield "", _parse(read_text(path, _LIMIT_MIB), first_line=1)
        return
    yield from ((f"line {number}: ", value) for number, value in chain(head, lines))


def _spans_lines(path: Path, head: list[tuple[int, Any]]) -> bool:
    """Whether a first line that is not JSON opens a document, and is no damaged record."""
    return (
        isinstance(head[0][1], Unreadable)
        and path.stat().st_size <= _LIMIT_MIB * MIB
        and not isinstance(_parse(path.read_bytes(), first_line=1), Unreadable)
    )


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LIMIT_MIB * MIB), b""), 1):
            if len(line) == _LIMIT_MIB * MIB:
                raise UsageError(f"line {number} is larger than the limit of {_LIMIT_MIB} MiB")
            if line.strip(b"\xef\xbb\xbf \t\r\n"):
                yield number, _parse(line.rstrip(), first_line=number)


def _parse(content: str | bytes, first_line: int) -> Any:
    try:
        return json.loads(content if isinstance(content, str) else content.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        return Unreadable(f"line {first_line + error.lineno - 1}: not JSON ({error.msg})")
    except UnicodeDecodeError:
        return Unreadable(f"line {first_line}: not UTF-8 text")
    except (ValueError, RecursionError):
        return Unreadable(f"line {first_line}: a value is too deeply nested or too long")


def _outdated_snapshots(path: Path) -> set[int]:
    """Some recorders write a conversation again after each turn. Only its longest form counts."""
    whole: dict[str, list[int]] = {}
    beginnings: set[str] = set()
    for number, (_, record) in enumerate(_records(path)):
        chat = common.decoded(within(record, "messages"))
        if isinstance(chat, list) and chat and all(isinstance(m, dict) for m in chat):
            start = repr(record.get("env_index"))
            *earlier, last = accumulate(chat, _extend_hash, initial=start)
            whole.setdefault(last, []).append(number)
            beginnings.update(earlier)
    return {number for last in beginnings.intersection(whole) for number in whole[last]}


def _extend_hash(so_far: str, message: Record) -> str:
    return short_hash(so_far + repr([message.get(name) for name in _SAID]))
