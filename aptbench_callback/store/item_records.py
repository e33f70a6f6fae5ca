"""An evaluation's item records on disk.

Format 2 has two Parquet files. `items-<hash>.parquet` holds what was asked, which is the same at
every step and so is stored once. `<evaluation>.items.parquet` holds the answers, row for row, with
a column for each metric. Format 1 has whole records in `<evaluation>.items.jsonl`.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.store.results import ItemRecord

_ANSWER_FIELDS = ("output", "prediction", "failure")
_METRIC = "metrics."  # starts the name of a metric's column


class ItemId(NamedTuple):
    """Equal in two runs only if they asked the same thing."""

    task: str
    cluster: str
    row: int
    prompt_hash: str | None
    gold: str | None

    @classmethod
    def of(cls, record: ItemRecord) -> "ItemId":
        return cls(record.task, record.cluster, record.row, record.prompt_hash, record.gold)


class ItemIndex:
    """Where each item is in the columns. Evaluations of the same items share one of these."""

    def __init__(self, ids: Sequence[ItemId]) -> None:
        self.by_task: dict[str, dict[ItemId, int]] = {}
        for position, item in enumerate(ids):
            self.by_task.setdefault(item.task, {})[item] = position


@dataclass(frozen=True, eq=False)
class ItemColumns:
    """All that statistics need of an evaluation's items."""

    index: ItemIndex
    metrics: dict[str, NDArray[np.float64]]  # NaN where an item lacks the metric

    @classmethod
    def of(cls, records: Sequence[ItemRecord]) -> "ItemColumns":
        return cls(_shared_index(tuple(map(ItemId.of, records))), _metric_columns(records))


def write_items(stem: Path, records: Sequence[ItemRecord]) -> None:
    """`stem` is the evaluation's own file, without its suffix."""
    if not records:
        return
    fields = [name for name in ItemRecord.model_fields if name != "metrics"]
    asked: dict[str, Any] = {name: [getattr(record, name) for record in records] for name in fields}
    asked["skips"] = [json.dumps(skips) if skips else None for skips in asked["skips"]]
    answers = {name: asked.pop(name) for name in _ANSWER_FIELDS}
    answers |= {_METRIC + name: column for name, column in _metric_columns(records).items()}
    name = f"items-{hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]}.parquet"
    _write(stem.with_name(name), asked, {})  # each time, which also mends a damaged one
    _write(_answers_file(stem), answers, {"items": name})


def read_items(stem: Path) -> list[ItemRecord]:
    if not (path := _answers_file(stem)).exists() and _lines_file(stem).exists():
        with _readable(_lines_file(stem)):
            lines = _lines_file(stem).read_bytes().splitlines()
            return [ItemRecord.model_validate_json(line) for line in lines]
    with _readable(path):
        answers = _open(path)
        with _readable(asked_path := _asked_file(path, answers)):
            asked = _open(asked_path).read(use_threads=False).to_pylist()
        records = []
        for fields, answer in zip(asked, answers.read(use_threads=False).to_pylist(), strict=True):
            fields |= {name: answer.pop(name) for name in _ANSWER_FIELDS}
            fields["skips"] = json.loads(fields["skips"] or "{}")
            metrics = {name.removeprefix(_METRIC): v for name, v in answer.items() if v is not None}
            records.append(ItemRecord(**fields, metrics=metrics))
        return records


def read_columns(stem: Path) -> ItemColumns:
    """Reads no text, and reads what was asked only once a run."""
    if not (path := _answers_file(stem)).exists():
        return ItemColumns.of(read_items(stem))
    with _readable(path):
        answers = _open(path)
        names = [name for name in answers.schema_arrow.names if name.startswith(_METRIC)]
        table = answers.read(names, use_threads=False)
        # Copied, so that the memory goes back to the system when statistics let go of it.
        metrics = {name.removeprefix(_METRIC): np.array(table[name], float) for name in names}
        return ItemColumns(_read_index(_asked_file(path, answers)), metrics)


def require_items(stem: Path) -> None:
    """Finds a file that is missing or cut short, without reading the answers."""
    if not (path := _answers_file(stem)).exists():
        read_items(stem)
        return
    with _readable(path):
        asked = _asked_file(path, _open(path))
    with _readable(asked):
        _open(asked)


def _metric_columns(records: Sequence[ItemRecord]) -> dict[str, NDArray[np.float64]]:
    names = dict.fromkeys(name for record in records for name in record.metrics)
    return {name: np.array([r.metrics.get(name, np.nan) for r in records], float) for name in names}


@lru_cache(maxsize=32)
def _shared_index(ids: tuple[ItemId, ...]) -> ItemIndex:
    return ItemIndex(ids)


@lru_cache(maxsize=256)  # the name holds a hash of the content, so the file never changes
def _read_index(path: Path) -> ItemIndex:
    with _readable(path):
        columns = _open(path).read(list(ItemId._fields), use_threads=False).to_pydict()
    return _shared_index(tuple(map(ItemId, *(columns[name] for name in ItemId._fields))))


def _write(path: Path, columns: dict[str, Any], metadata: dict[str, str]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    content = pa.BufferOutputStream()
    parquet.write_table(
        pa.table(arrays, metadata=metadata),
        content,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    write_atomically(path, content.getvalue().to_pybytes())


def _open(path: Path) -> Any:
    from pyarrow import parquet  # not before it is needed, since training imports this module

    return parquet.ParquetFile(path, page_checksum_verification=True)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise UsageError(f"{path} is missing or damaged.") from error


def _asked_file(path: Path, answers: Any) -> Path:
    return path.with_name(answers.metadata.metadata[b"items"].decode())


def _answers_file(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.items.parquet")


def _lines_file(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.items.jsonl")
