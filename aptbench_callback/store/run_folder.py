"""A run folder: the record that W&B, the log and the commands are views of."""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import Stored, list_names
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.lineage import (
    Attempt,
    Lineage,
    Origin,
    Progress,
    Schedule,
    ancestry,
    find_parent,
)
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import Evaluation, ItemColumns, ItemFiles, ItemRecord, Method
from aptbench_callback.store.spool import snapshots

_PACKAGES = ("aptbench-callback", "torch", "transformers", "accelerate", "deepspeed")
_RESULT_FILE = re.compile(r"(step-(\d+)\.attempt-(\d+))\.(json|items\.\w+|unscored)")
_COPY = "attempt.copy.json"  # every earlier result depends on where a launch started
_Record = TypeVar("_Record", bound=Stored)


class _PlannedRates(Stored):
    rates: list[tuple[int, float]]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spool = path / "spool"
        self.merge = path / "merge"
        self.logs = path / "logs"
        self.unfinished = path / "unfinished"
        self._results = path / "results"
        self._read: dict[Path, tuple[tuple[int, int], Stored | None]] = {}

    @classmethod
    def find(cls, path: Path) -> "RunFolder | None":
        """Takes the run folder, its spool, or the Trainer's output folder above it."""
        nearby = [path, path / "aptbench", *([path.parent] if path.name == "spool" else [])]
        return next((cls(p.absolute()) for p in nearby if (p / "attempts").is_dir()), None)

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if run := cls.find(path):
            return run
        raise UsageError(f"{path} is not a run folder: it has no attempts/ folder.")

    def attempts(self) -> list[Attempt]:
        names = list_names(self.path / "attempts")
        numbers = sorted(int(name) for name in names if name.isdecimal())
        found = {number: self.attempt(number) for number in numbers}
        if not all(found.values()):
            # A launch that was refused has no file either, and nothing refers to it.
            used = {a.parent for a in found.values() if a} | {n for _, n in self._listed().values()}
            for number in (number for number in numbers if not found[number]):
                path = self.file_of(number)
                if number in used or path.exists() or path.with_name("log.jsonl").exists():
                    found[number] = _lost_attempt(number, path)
        return [*filter(None, found.values())]

    def file_of(self, attempt: int, name: str = "attempt.json") -> Path:
        return self.path / "attempts" / str(attempt) / name

    def model_folder(self, attempt: int) -> Path:
        """The tokenizer and config of a training attempt."""
        return self.file_of(attempt, "model")

    def begin_attempt(
        self,
        settings: Settings,
        window: int,
        start_step: int | None,
        schedule: Schedule | None = None,
        origin: Origin | None = None,
        stamps: bool = False,
    ) -> Attempt:
        earlier = self.attempts()
        trainings = [] if start_step is None else [a for a in earlier if a.start_step is not None]
        progress = {a.number: self.progress(a.number) for a in trainings}
        # Had a launch that stamps its checkpoints written this one, there would be an origin.
        writers = [a for a in trainings if origin or not (stamps and a.stamps)]
        parent, parent_step = find_parent(writers, progress, start_step or 0, origin)
        number = max((a.number for a in earlier), default=0) + 1
        with _writing(self.path):
            self.logs.mkdir(parents=True, exist_ok=True)
            while not _create(self.model_folder(number).parent):
                number += 1
        attempt = Attempt(
            number=number,
            start_step=start_step,
            parent=parent,
            parent_step=parent_step,
            stamps=stamps,
            window=window,
            settings=settings.model_dump(),
            schedule=schedule,
            versions=versions(),
        )
        if start_step is not None:
            self.note_progress(number, Progress.under_way(start_step, 0))
        self._write_attempt(attempt)
        return attempt

    def holds(self, launch_id: str) -> bool:
        """Opens one exact path, since a network file system may list a folder as it was."""
        with suppress(OSError, ValueError):
            attempt = self.attempt(int(launch_id.split("-")[0]))
            return attempt is not None and attempt.is_launch(launch_id)
        return False

    def last_training(self) -> Attempt | None:
        return _last_training(self.attempts())

    def progress(self, attempt: int) -> Progress:
        if progress := Progress.read_unless_damaged(path := self.file_of(attempt, "progress.json")):
            return progress
        if not path.exists():
            warn_once(f"{path} is missing.")
        steps = (step for step, own in self._listed().values() if own == attempt)
        return Progress(step=max(steps, default=0), at_most=sys.maxsize)

    def note_progress(self, attempt: int, progress: Progress) -> None:
        progress.write(self.file_of(attempt, "progress.json"))

    def store_planned_rates(self, attempt: int, rates: Sequence[tuple[int, float]]) -> None:
        if rates:
            _PlannedRates(rates=list(rates)).write(self.file_of(attempt, "rates.json"))

    def planned_rates(self) -> list[tuple[int, float]]:
        """The learning rate at some steps, from 0 to the end of the newest launch's schedule.

        A resume may change the schedule, so each step has the rate of the launch that trained it.
        """
        attempts = self.attempts()
        training = _last_training(attempts)
        if not training:  # `watch` stores those that its checkpoints give
            return next(filter(None, (self._rates_of(a.number) for a in reversed(attempts))), [])
        if not (rates := self._rates_of(training.number)):
            return []
        _, *earlier = ancestry(attempts, training.number, rates[-1][0]).items()
        for number, until in earlier:
            if (own := self._rates_of(number)) is None:
                return []
            if own:
                rates = [r for r in own if r[0] < until] + [r for r in rates if r[0] >= until]
        return rates

    def withdraw(self, attempt: Attempt) -> None:
        """A launch that was refused must not roll anything back."""
        self.file_of(attempt.number, _COPY).unlink(missing_ok=True)
        self.file_of(attempt.number).unlink(missing_ok=True)

    def has_trained_since(self, attempt: int) -> bool:
        """Whether a later launch has left any sign of a step."""
        starts = {a.number: a.start_step or 0 for a in self._trainings_after(attempt)}
        signs = [*self._listed().values(), *((s.step, s.attempt) for s in snapshots(self.spool))]
        signs += [(self.progress(number).step, number) for number in starts]
        return any(step > starts.get(number, step) for step, number in signs)

    def take_back(self, attempt: int) -> None:
        """Makes this the run's newest launch again. The caller holds the training lock."""
        for later in self._trainings_after(attempt):
            self._write_attempt(later.model_copy(update={"format": 3, "never_trained": True}))
            for snapshot in (s for s in snapshots(self.spool) if s.attempt == later.number):
                snapshot.remove()

    def write(self, evaluation: Evaluation, items: Iterable[ItemRecord] = ()) -> None:
        """Each result has two files, so that one shows the loss of the other."""
        self._item_files(evaluation).write(list(items))
        evaluation.write(self._results / f"{evaluation.name}.json")
        if evaluation.status != "ok":
            (self._results / f"{evaluation.name}.unscored").touch()

    def items(self, evaluation: Evaluation) -> list[ItemRecord]:
        return self._item_files(evaluation).read() if evaluation.status == "ok" else []

    def items_unless_damaged(self, evaluation: Evaluation) -> list[ItemRecord]:
        with _unless_damaged():
            return self.items(evaluation)
        return []

    def has_items(self, evaluation: Evaluation) -> bool:
        with _unless_damaged():
            self._item_files(evaluation).require()
            return True
        return False

    def item_columns(self, evaluation: Evaluation) -> ItemColumns:
        return self._item_files(evaluation).columns()

    def result_names(self) -> set[str]:
        names = (name for name in list_names(self._results) if name.startswith("step-"))
        return {name.removesuffix(".json") for name in names if name.endswith(".json")}

    def result(self, name: str) -> Evaluation | None:
        return Evaluation.read_unless_damaged(self._results / f"{name}.json")

    def stored_at(self, evaluation: Evaluation) -> float:
        return (self._results / f"{evaluation.name}.json").stat().st_mtime

    def forget_skip(self, name: str) -> None:
        if (result := self.result(name)) and result.status == "skipped":
            (self._results / f"{name}.unscored").unlink(missing_ok=True)
            (self._results / f"{name}.json").unlink()

    def stored(self) -> list[Evaluation]:
        """Every result on disk, those that were rolled back too."""
        return self._stored_and_lost()[0]

    def evaluations(self) -> list[Evaluation]:
        """The run as it stands, in step order. A result replaces those that it lacks nothing of."""
        live, lost = self._not_rolled_back()
        # A lost result may have replaced earlier ones, which must not come back in its place.
        live = [e for e in live if e.attempt >= lost.get(e.step, 0)]
        # A checkpoint that was written again has other weights.
        newest = {e.step: e.weights_id for e in live if e.weights_id and e.status != "skipped"}
        live = [e for e in live if e.weights_id in (None, newest.get(e.step, e.weights_id))]
        scored, later_suites = [], dict[tuple[int, str], set[str]]()
        for e in (e for e in reversed(live) if e.status == "ok"):
            suites = set(e.method.suites if e.method else ())
            if (later := later_suites.get((e.step, e.series))) is None or suites - later:
                scored.append(e)
                later_suites[e.step, e.series] = suites | (later or set())
        steps = {e.step for e in scored}
        unscored = {e.step: e for e in live if e.step not in steps}
        return sorted([*scored, *unscored.values()], key=lambda e: (e.step, e.attempt))

    def scored_steps(self, method: Method) -> dict[int, Evaluation]:
        """By step, the result that has a point for each of this method's curves."""
        series, wanted = self.series_for(method), method.suites.items()
        return {
            e.step: e
            for e in self.evaluations()
            if e.method and e.series == series and wanted <= e.method.suites.items()
        }

    def named(self) -> list[Evaluation]:
        """The results that hold the curves' names. One that was replaced keeps them."""
        return [e for e in self._not_rolled_back()[0] if e.method]

    def series_for(self, method: Method) -> str:
        return series_name(method, self.named())

    def _not_rolled_back(self) -> tuple[list[Evaluation], dict[int, int]]:
        """Also, by step, the last attempt whose result is lost."""
        (stored, lost), lineage = self._stored_and_lost(), Lineage(self.attempts())
        live = [e for e in stored if not lineage.rolled_back(e.attempt, e.step)]
        return _split_by_precision(live), {s: a for s, a in lost if not lineage.rolled_back(a, s)}

    def _stored_and_lost(self) -> tuple[list[Evaluation], list[tuple[int, int]]]:
        stored, lost = [], []
        for name, place in sorted(self._listed().items(), key=lambda entry: entry[1]):
            if result := self._cached(Evaluation, path := self._results / f"{name}.json"):
                stored.append(result)
            elif path.exists():
                lost.append(place)
            elif not (self.spool / name).exists():  # or else it is being written
                warn_once(f"{path} is missing.")
                lost.append(place)
        return sorted(stored, key=lambda e: (e.step, e.attempt)), lost

    def _listed(self) -> dict[str, tuple[int, int]]:
        """The step and attempt of each result that has any file."""
        found = filter(None, map(_RESULT_FILE.fullmatch, list_names(self._results)))
        return {name[1]: (int(name[2]), int(name[3])) for name in found}

    def _cached(self, kind: type[_Record], path: Path) -> _Record | None:
        """Reads a file again only if it has changed."""
        try:
            stat = path.stat()
            version, known = (stat.st_mtime_ns, stat.st_size), self._read.get(path)
            if known is None or known[0] != version:
                known = self._read[path] = version, kind.read_unless_damaged(path)
        except FileNotFoundError:
            return None
        return known[1] if isinstance(known[1], kind) else None

    def attempt(self, number: int) -> Attempt | None:
        path = self.file_of(number)
        if attempt := self._cached(Attempt, path):
            return attempt
        if (attempt := self._cached(Attempt, path.with_name(_COPY))) and not path.exists():
            warn_once(f"{path} is missing, so its copy is read.")
        return attempt

    def _item_files(self, evaluation: Evaluation) -> ItemFiles:
        return ItemFiles(self._results / evaluation.name)

    def _write_attempt(self, attempt: Attempt) -> None:
        attempt.write(path := self.file_of(attempt.number))
        attempt.write(path.with_name(_COPY))

    def _trainings_after(self, attempt: int) -> list[Attempt]:
        return [a for a in self.attempts() if a.number > attempt and a.start_step is not None]

    def _rates_of(self, number: int) -> list[tuple[int, float]] | None:
        """None where they are lost."""
        if not (path := self.file_of(number, "rates.json")).is_file():
            return []
        planned = _PlannedRates.read_unless_damaged(path)
        return planned.rates if planned else None


def series_name(method: Method, evaluations: Iterable[Evaluation]) -> str:
    """What to add to this method's keys, in a run that holds these evaluations.

    A name is never shared by methods that differ in precision, or in any suite's fingerprint.
    """
    known: dict[str, list[Method]] = {}
    for evaluation in evaluations:
        if evaluation.method:
            known.setdefault(evaluation.series, []).append(evaluation.method)
    for series, methods in known.items():
        if all(map(method.shares_series, methods)):
            return series
    if not known:
        return ""
    if alike := [series for series, methods in known.items() if all(map(method.is_like, methods))]:
        name = f"{min(alike, key=len)}@{method.dtype}"
    elif all(other.window != method.window for methods in known.values() for other in methods):
        name = f"@{method.window}"
    else:
        name = f"@{method.fingerprint[:8]}{method.suites.get('control', '')[:4]}"
    while name in known:
        name += "-" + hashlib.sha256(ascii(sorted(method.suites.items())).encode()).hexdigest()[:6]
    return name


def _split_by_precision(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """A stored series may hold several precisions. The first keeps its name."""
    first: dict[str, str] = {}
    for evaluation in sorted(evaluations, key=lambda e: (e.attempt, e.step)):
        if evaluation.method:
            first.setdefault(evaluation.series, evaluation.method.dtype)
    return [
        e.model_copy(update={"series": f"{e.series}@{e.method.dtype}"})
        if e.method and e.method.dtype != first[e.series]
        else e
        for e in evaluations
    ]


def _lost_attempt(number: int, path: Path) -> Attempt | None:
    """What can still be told of a launch whose file is lost, and has no copy."""
    with suppress(OSError, ValueError, TypeError):
        start = from_json(path.read_bytes(), allow_partial=True)
        if "window" in start:  # which follows all that says where it started
            return Attempt.model_validate({**start, "settings": {}, "versions": {}})
    if not path.with_name("progress.json").exists():  # a command, on which no result depends
        warn_once(f"{path} is missing or damaged.")
        return None
    warn_once(f"{path} is missing or damaged, so the results that led to it are left out.")
    return Attempt(number=number, start_step=0, window=0, settings={}, versions={})


def _last_training(attempts: Sequence[Attempt]) -> Attempt | None:
    trainings = (a for a in reversed(attempts) if a.start_step is not None and a.settings)
    return next((a for a in trainings if not a.never_trained), None)


def claim_folder(
    path: Path, origin: Origin | None, *, is_trial: bool = False
) -> tuple[RunFolder, Lock]:
    """A run folder has one training job at a time. Any other gets a folder inside it.

    So does each trial of a search. A resume goes back to the folder of its checkpoint's launch.
    """
    with _writing(path):
        (path / "locks").mkdir(parents=True, exist_ok=True)
    others = [path / name for name in list_names(path) if name.startswith(("trial-", "parallel-"))]
    home = [p for p in (path, *others) if origin and RunFolder(p).holds(origin.launch_id)]
    if is_trial:
        trials = (path / f"trial-{number}" for number in count(1))
        choices = chain(home, (trial for trial in trials if not trial.exists()))
    else:
        choices = chain(home or [path], (path / f"parallel-{number}" for number in count(2)))
    for tried, folder in enumerate(choices):
        lock = Lock(folder, "training")
        if lock.acquire():
            if tried and not is_trial:
                logger.warning(
                    f"Another job or callback is using {path}, so this one's results go to "
                    f"{folder}. Set output_dir to choose a folder."
                )
            break
    return RunFolder(folder), lock


@contextmanager
def _unless_damaged() -> Iterator[None]:
    """A result's scores are in a file of their own, and stand without its items."""
    try:
        yield
    except UsageError as error:
        warn_once(f"{error} The items in it are left out.")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise UsageError(f"output_dir: cannot write {folder}: {error.strerror}.") from error


def _create(folder: Path) -> bool:
    """False if another job has taken this name."""
    folder.parent.mkdir(exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


class LogRow(BaseModel):
    step: int
    tokens: int | None = None
    loss: float | None = None
    learning_rate: float | None = None


def append_log(run: RunFolder, attempt: int, rows: Sequence[LogRow]) -> None:
    with run.file_of(attempt, "log.jsonl").open("a", encoding="utf-8") as file:
        file.writelines(row.model_dump_json(exclude_none=True) + "\n" for row in rows)


def read_log(run: RunFolder) -> list[LogRow]:
    """The steps that led to the run's present weights."""
    attempts, rows = run.attempts(), {}
    lineage = Lineage(attempts)
    for attempt in attempts:
        if (path := run.file_of(attempt.number, "log.jsonl")).is_file():
            for line in path.read_bytes().splitlines():
                with suppress(ValidationError):  # a killed job leaves half a line
                    row = LogRow.model_validate_json(line)
                    if not lineage.rolled_back(attempt.number, row.step):
                        rows[row.step] = row
    return [rows[step] for step in sorted(rows)]
