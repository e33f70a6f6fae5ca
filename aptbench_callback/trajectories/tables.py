"""Runs that are kept in a table, or were once: Parquet, and what Arrow does to a record."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aptbench_callback.base.errors import UsageError, first_line
from aptbench_callback.trajectories.common import Record, decoded
from aptbench_callback.trajectories.messages import TURN_LISTS

_PROSE = ("system", "instruction")
_ARGUMENTS_DEPTH = 3  # as in tool_calls.function.arguments
_ROWS_AT_ONCE = 16  # a row is a whole run


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return True
    if not path.is_file():  # to look into a pipe would use it up
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                yield from map(_as_json, batch.to_pylist())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Parquet ({first_line(error)}).") from error


def restored(record: Record) -> Record:
    """With the fields that were held as JSON text, and without the nulls that Arrow adds."""
    record = {name: value if name in _PROSE else decoded(value) for name, value in record.items()}
    for name in TURN_LISTS:
        if isinstance(record.get(name), list):
            turns = [decoded(turn) for turn in record[name]]
            for turn in turns:
                if isinstance(turn, dict) and "tool_calls" in turn:
                    turn["tool_calls"] = decoded(turn["tool_calls"])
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
