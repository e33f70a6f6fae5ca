"""From a file to its runs, whose format is recognised from their content."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.base.files import MIB, files_under, read_text
from aptbench_callback.base.log import logger
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.trajectories import atif, chat, common, openhands, swe_agent
from aptbench_callback.trajectories.common import Record, decoded, text, within
from aptbench_callback.trajectories.trajectory import Trajectory

_READERS = (atif.read, swe_agent.read, openhands.read, swe_agent.read_mini, chat.read)
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".parquet")
_OPENS_RUNS = rb'PAR1|(?:\xef\xbb\xbf)?[\s\[]*\{\s*"'
_RUN_FIELDS = {"messages", "history", "steps", "traj", "conversations", "contents", "trajectory"}
_SAID = (
    *("role", "content", "tool_calls", "function_call"),
    *("arguments", "output", "parts", "from", "value"),
)
_LIMIT_MIB = 256  # for one JSON value: a file of JSON Lines can be any size
_UNKNOWN = "not SWE-agent, mini-swe-agent, OpenHands, ATIF, tau-bench or chat messages"
_PROSE = ("system", "instruction")
_ARGUMENTS_DEPTH = 3  # as in tool_calls.function.arguments
_ROWS_AT_ONCE = 16  # a row is a whole run
_ID_PLACES = ("instance_id", "replay_config.problem_statement.id", "task_id", "id", "session_id")
_ENDED_WELL = re.compile(r"submitted|(succe\w+|completed?|finished|done|ok|0)$", re.IGNORECASE)
_OUTCOME_PLACES = (
    *("", "report", "test_result report", "test_result", "info", "extra", "metadata"),
    *("reward_info", "info reward_info"),
)
_VERDICTS = dict.fromkeys(("true", "1", "1.0"), True)
_VERDICTS |= dict.fromkeys(("false", "0", "0.0", "no", "failed", "failure", "unresolved"), False)


class Unreadable(NamedTuple):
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
            elif file.suffix.lower() in _SUFFIXES or re.match(_OPENS_RUNS, _opening(file)):
                found.setdefault(real, (file, file.relative_to(path).as_posix()))
            else:
                ignored.append(file)
    if not found:
        raise UsageError(f"{', '.join(map(str, paths))} holds no JSON or Parquet files.")
    if ignored:
        count = f"{len(ignored):,}, such as {ignored[0]}"
        logger.info(f"Files that are not JSON or Parquet are ignored: {count}.")
    return list(found.values())


def read_runs(path: Path) -> Iterator[Trajectory | Unreadable]:
    """A bad record costs that record alone."""
    try:
        records = _records(path)
        if not (first := list(islice(records, 2))):
            raise UsageError("it is empty")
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
        saved = _restored(saved)
        # mini-swe-agent's own files list the actions that it ran.
        record = saved if swe_agent.is_mini_file(saved) else chat.as_openai(saved)
        if run := next(filter(None, (read(record) for read in _READERS)), None):
            run.id = run.id or _first_id(record, *_ID_PLACES)
            run.success, run.record = _recorded_outcome(record), saved
            run.task_id = _first_id(record, "instance_id", "task_id")
            if run.task_id.isdigit():  # only within its set, which the system message stands for
                run.task_id += f"-{short_hash(run.instructions)}"
            return run
    except common.UnreadCallsError as error:
        return Unreadable(f"{place}its call format is not supported ({error})")
    except KeyError as error:
        return Unreadable(f"{place}the field {error} is missing")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        return Unreadable(f"{place}a field is not as its format has it ({error})")
    if name := next((n for n in sorted(_RUN_FIELDS) if isinstance(saved.get(n), str)), None):
        return Unreadable(f"{place}`{name}` is a string that holds no JSON list")
    return Unreadable(place + _UNKNOWN)


def _recorded_outcome(record: Record) -> bool | None:
    for names in (["resolved"], ["success", "reward"]):  # a test's verdict before any other
        paths = ((*place.split(), name) for place in _OUTCOME_PLACES for name in names)
        values = (str(within(record, *path)).strip().lower() for path in paths)
        # Any other reward is on a scale that we do not know.
        if verdicts := [_VERDICTS[value] for value in values if value in _VERDICTS]:
            return all(verdicts)
    # To submit is not to solve, but a run that stopped short of submitting has failed.
    status = text(within(record, "info", "exit_status") or record.get("exit_status"))
    return False if status and not _ENDED_WELL.match(status.strip()) else None


def _first_id(record: Record, *places: str) -> str:
    values = (within(record, *place.split(".")) for place in places)
    ids = (value if isinstance(value, str) else common.integer(value) for value in values)
    return next((str(id_) for id_ in ids if id_ is not None), "")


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
    is_item = chat.is_item(value) or value.get("object") == "response"
    return is_event or is_item or bool({"role", "from", "action", "observation"} & set(value))


def _as_record(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    is_chat = any(within(entry, "role") or within(entry, "from") for entry in value)
    return {"messages" if is_chat else "history": value}


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    if is_parquet(path):
        yield from ((f"row {n}: ", row) for n, row in enumerate(parquet_rows(path), 1))
        return
    lines = _lines(path)
    head = list(islice(lines, 2))
    is_lines = any(isinstance(value, dict | list) for _, value in head)
    # A first line that is not JSON either opens a document, or is a damaged record.
    if is_lines and isinstance(head[0][1], Unreadable) and path.stat().st_size <= _LIMIT_MIB * MIB:
        is_lines = isinstance(_parse(path.read_bytes(), start=1), Unreadable)
    if is_lines:
        yield from ((f"line {number}: ", value) for number, value in chain(head, lines))
    elif head:
        yield "", _parse(read_text(path, _LIMIT_MIB), start=1)


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LIMIT_MIB * MIB), b""), 1):
            if len(line) == _LIMIT_MIB * MIB:
                raise UsageError(f"line {number} is larger than the limit of {_LIMIT_MIB} MiB")
            if line.strip(b"\xef\xbb\xbf \t\r\n"):
                yield number, _parse(line.rstrip(), start=number)


def _parse(content: str | bytes, start: int) -> Any:
    try:
        return json.loads(content if isinstance(content, str) else content.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        return Unreadable(f"line {start + error.lineno - 1}: not JSON ({error.msg})")
    except UnicodeDecodeError:
        return Unreadable(f"line {start}: not UTF-8 text")
    except (ValueError, RecursionError):
        return Unreadable(f"line {start}: a value is too deeply nested or too long")


def _outdated_snapshots(path: Path) -> set[int]:
    """Some recorders write a conversation again after each turn. Only its longest form counts."""
    whole: dict[str, list[int]] = {}
    beginnings: set[str] = set()
    for number, (_, record) in enumerate(_records(path)):
        messages = decoded(within(record, "messages"))
        if isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages):
            said = (repr([message.get(name) for name in _SAID]) for message in messages)
            start = repr(record.get("env_index"))
            *earlier, last = accumulate(said, lambda a, b: short_hash(a + b), initial=start)
            whole.setdefault(last, []).append(number)
            beginnings.update(earlier)
    return {number for last in beginnings.intersection(whole) for number in whole[last]}


def _opening(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(256)
    return b'{"'  # it passes for JSON, so that reading it says why that fails


def is_parquet(path: Path) -> bool:
    # To look into a pipe would use it up.
    return path.suffix.lower() == ".parquet" or (path.is_file() and _opening(path)[:4] == b"PAR1")


def parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                yield from map(_as_json, batch.to_pylist())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet ({first_line(error)}).") from error


def _restored(record: Record) -> Record:
    """With the fields that were held as JSON text, and without the nulls that Arrow adds."""
    record = {name: value if name in _PROSE else decoded(value) for name, value in record.items()}
    for name in chat.TURN_LISTS:
        if isinstance(record.get(name), list):
            turns = [decoded(turn) for turn in record[name]]
            for turn in turns:
                if isinstance(calls := within(turn, "tool_calls"), str):
                    turn["tool_calls"] = None if calls == "null" else decoded(calls)
            record[name] = _as_json(turns) if _is_padded(turns) else turns
    return record


def _is_padded(turns: list[Any]) -> bool:
    """Arrow gives all objects at one path the same fields. Elsewhere, a null is the agent's own."""
    shapes: defaultdict[tuple[str, ...], set[frozenset[str]]] = defaultdict(set)
    tools: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for path, fields in _objects(turns, ()):
        shapes[path].add(frozenset(fields))
        arguments = fields.get("arguments")
        if isinstance(arguments, dict) and None in arguments.values():
            tools[*path, "arguments"].add(str(fields.get("name")))
    if all(len(own) == 1 for own in shapes.values()):
        return True
    # The messages' nulls may have been removed since. Several tools then show it, by one shape.
    return any(len(names) > 1 and len(shapes[path]) == 1 for path, names in tools.items())


def _objects(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Record]]:
    if isinstance(value, list):
        for own in value:
            yield from _objects(own, path)
    elif isinstance(value, dict):
        yield path, value
        for name, own in value.items() if len(path) < _ARGUMENTS_DEPTH else ():
            yield from _objects(own, (*path, name))


def _as_json(value: Any) -> Any:
    """Without fields that are null. Arrow gives a map as pairs, and has bytes and dates."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {str(name): _as_json(own) for name, own in value.items() if own is not None}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)
