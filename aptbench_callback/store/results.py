"""The stored outcome of an evaluation, and of each item."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, write_atomically

APTBENCH = "aptbench"
MERGED = "merged/"  # starts the keys and metrics of a mean of weights
LEAKED = "leaked"  # an item's metric, and the key with their percentage
_ANSWER_FIELDS = ("output", "prediction", "failure")
_METRIC = "metrics."  # starts the name of a metric's column


class ItemRecord(BaseModel):
    suite: str
    task: str
    row: int
    cluster: str
    prompt_hash: str | None = None
    prompt_tokens: int | None = None
    shots: int | None = None
    gold: str | None = None
    output: str | None = None
    prediction: str | None = None
    failure: str | None = None  # why an episode failed
    metrics: dict[str, float] = {}
    skips: dict[str, str] = {}  # why a metric is absent


@dataclass(slots=True)  # a quarter of a model's memory, and a long comparison holds a million
class Score:
    value: float
    low: float | None  # the 95% interval; none with a single cluster
    high: float | None
    scored: int  # rows
    total: int  # rows in the tasks that were scored
    row_share: float = 0  # of a task's rows, in the mean over those tasks
    chance: float | None = None
    parts: tuple[str, ...] = ()  # for an aggregate: the keys that it is the mean of,
    missing: tuple[str, ...] = ()  # those that it lacks,
    without: tuple[str, ...] = ()  # and its tasks that have no such metric

    @property
    def above_chance(self) -> bool | None:
        """Whether the interval shows it. None where there is nothing to guess among."""
        return None if self.chance is None else self.low is not None and self.low > self.chance

    @property
    def task_counts(self) -> tuple[int, int]:
        """The tasks that were scored, and that could be. ROUGE is no task of its own."""
        scored = {key.partition(":")[0] for key in self.parts}
        return len(scored), len(scored | {key.partition(":")[0] for key in self.missing})


class Difference(BaseModel):
    """This run minus its baseline, with a 95% interval."""

    value: float
    low: float
    high: float
    rows: int


class EndForecast(BaseModel):
    """Where a score will be at the end of the schedule, with a 95% interval."""

    step: int
    value: float
    low: float | None  # none where the interval is open on that side
    high: float | None


class Merged(BaseModel):
    """The weights whose mean the `merged/` keys are about."""

    size: int  # that was asked for
    steps: list[int]
    is_short: bool
    has_gaps: bool


class StopDecision(BaseModel):
    """A stop rule has fired."""

    step: int
    reason: str
    settings: dict[str, Any]  # `early_stop` and `baseline`, as they were


class Method(BaseModel):
    """How the scores of an evaluation were made.

    Each suite but APTBench adds a field of its own name: its fingerprint, or None if it was off.
    """

    model_config = ConfigDict(extra="allow")

    fingerprint: str  # APTBench's, or under items=none the first suite's
    chat: bool = False
    items: str = "none"
    note: str | None = None
    protocol: str
    window: int
    backend: str
    dtype: str
    comparable_with_paper: bool = False

    @property
    def suites(self) -> dict[str, str]:
        """The fingerprint of each suite that ran."""
        others = {name: value for name, value in (self.model_extra or {}).items() if value}
        return others if self.items == "none" else {APTBENCH: self.fingerprint} | others

    def is_like(self, other: "Method") -> bool:
        """Whether each key that both have means the same."""
        theirs = other.suites
        return self.fingerprint == other.fingerprint and all(
            theirs.get(name, fingerprint) == fingerprint
            for name, fingerprint in self.suites.items()
        )

    def shares_series(self, other: "Method") -> bool:
        """Precision alone moves a score by as much as many steps of training do."""
        return self.dtype == other.dtype and self.is_like(other)

    def describe(self) -> str:
        suites = [] if self.items == "none" else [f"{self.items} items, {self.protocol} protocol"]
        suites += [name for name in self.suites if name != APTBENCH]
        suites += ["chat template"] if self.chat else []
        return f"{', '.join(suites)}, {self.window:,}-token window, {self.backend} in {self.dtype}"


class Checkpoint(BaseModel):
    """Which weights an evaluation is about."""

    step: int
    attempt: int
    tokens: int | None = None
    source: str | None = None  # a saved model's path or name; none for a training snapshot
    weights_id: str | None = None  # changes when a saved model is written again

    @property
    def name(self) -> str:
        return f"step-{self.step:09d}.attempt-{self.attempt}"


class Evaluation(Stored, Checkpoint):
    format: int = 3  # 2 has its items in Parquet; 3 adds `suffixes`, `tasks` and `merged`
    status: Literal["ok", "failed", "skipped"]
    reason: str | None = None
    method: Method | None = None
    # Added to each key where the method is not the run's first, so unlike curves stay apart.
    series: str = ""
    suffixes: dict[str, str] = {}  # by key, in place of `series`, where an earlier curve goes on
    tasks: dict[str, str] = {}  # each one's fingerprint
    scores: dict[str, Score] = {}
    health: dict[str, float] = {}
    baseline: dict[str, Difference] = {}
    forecast: dict[str, EndForecast] = {}
    stop: StopDecision | None = None
    merged: Merged | None = None
    remarks: list[str] = []

    @classmethod
    def of(cls, checkpoint: Checkpoint, **outcome: Any) -> "Evaluation":
        return cls(**checkpoint.model_dump(), **outcome)

    def curve_name(self, key: str) -> str:
        return key + self.suffixes.get(key, self.series)

    def merge_size(self, key: str) -> int:
        """How many neighbouring evaluations share weights, and so noise, under this key."""
        return self.merged.size if self.merged and key.startswith(MERGED) else 1

    def is_settled(self, key: str) -> bool:
        """Whether it has this key, and not from a window that is short."""
        is_short = self.merge_size(key) > 1 and self.merged and self.merged.is_short
        return key in self.scores and not is_short

    def with_keys(self, keys: Collection[str]) -> "Evaluation":
        """Without all that is about its other keys."""
        kept: dict[str, Any] = {
            field: {key: value for key, value in getattr(self, field).items() if key in keys}
            for field in ("scores", "baseline", "forecast")
        }
        stops = self.stop and self.stop.settings.get("key") in keys
        return self.model_copy(update=kept | {"stop": self.stop if stops else None})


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


_shared_index = lru_cache(maxsize=32)(ItemIndex)


@dataclass(frozen=True, eq=False)
class ItemColumns:
    """All that statistics need of an evaluation's items."""

    index: ItemIndex
    metrics: dict[str, NDArray[np.float64]]  # NaN where an item lacks the metric

    @classmethod
    def of(cls, records: Sequence[ItemRecord]) -> "ItemColumns":
        return cls(_shared_index(tuple(map(ItemId.of, records))), _metric_columns(records))


class ItemFiles:
    """An evaluation's answers. What was asked is in a file that evaluations share."""

    def __init__(self, stem: Path) -> None:
        """`stem` is the evaluation's own file, without its suffix."""
        self._answers, self._lines = Path(f"{stem}.items.parquet"), Path(f"{stem}.items.jsonl")

    def write(self, records: Sequence[ItemRecord]) -> None:
        if not records:
            return
        fields = [name for name in ItemRecord.model_fields if name != "metrics"]
        asked: dict[str, Any] = {name: [getattr(r, name) for r in records] for name in fields}
        asked["skips"] = [json.dumps(skips) if skips else None for skips in asked["skips"]]
        answers = {name: asked.pop(name) for name in _ANSWER_FIELDS}
        answers |= {_METRIC + name: column for name, column in _metric_columns(records).items()}
        name = f"items-{hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]}.parquet"
        _write(self._answers.with_name(name), asked, {})  # each time, which mends a damaged one
        _write(self._answers, answers, {"items": name})

    def read(self) -> list[ItemRecord]:
        if not self._answers.exists() and self._lines.exists():
            with _readable(self._lines):
                return [*map(ItemRecord.model_validate_json, self._lines.read_bytes().splitlines())]
        with _opened(self._answers) as answers:
            with _opened(self._asked(answers)) as file:
                asked = file.read(use_threads=False).to_pylist()
            records, rows = [], answers.read(use_threads=False).to_pylist()
            for fields, row in zip(asked, rows, strict=True):
                fields |= {name: row.pop(name) for name in _ANSWER_FIELDS}
                fields["skips"] = json.loads(fields["skips"] or "{}")
                metrics = {n.removeprefix(_METRIC): v for n, v in row.items() if v is not None}
                records.append(ItemRecord(**fields, metrics=metrics))
            return records

    def columns(self) -> ItemColumns:
        """Reads no text, and reads what was asked only once a run."""
        if not self._answers.exists():
            return ItemColumns.of(self.read())
        with _opened(self._answers) as answers:
            names = [name for name in answers.schema_arrow.names if name.startswith(_METRIC)]
            table = answers.read(names, use_threads=False)
            # Copied, so that the memory goes back to the system when statistics let go of it.
            metrics = {name.removeprefix(_METRIC): np.array(table[name], float) for name in names}
            return ItemColumns(_read_index(self._asked(answers)), metrics)

    def require(self) -> None:
        """Finds a file that is missing or cut short, without reading the answers."""
        if not self._answers.exists():
            self.read()
            return
        with _opened(self._answers) as answers, _opened(self._asked(answers)):
            pass

    def _asked(self, answers: Any) -> Path:
        return self._answers.with_name(answers.metadata.metadata[b"items"].decode())


def _metric_columns(records: Sequence[ItemRecord]) -> dict[str, NDArray[np.float64]]:
    names = dict.fromkeys(name for record in records for name in record.metrics)
    return {name: np.array([r.metrics.get(name, np.nan) for r in records], float) for name in names}


@lru_cache(maxsize=256)  # the name holds a hash of the content, so the file never changes
def _read_index(path: Path) -> ItemIndex:
    with _opened(path) as file:
        columns = file.read(list(ItemId._fields), use_threads=False).to_pydict()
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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from pyarrow import parquet  # not before it is needed, since training imports this module

    with _readable(path):
        yield parquet.ParquetFile(path, page_checksum_verification=True)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise UsageError(f"{path} is missing or damaged.") from error
