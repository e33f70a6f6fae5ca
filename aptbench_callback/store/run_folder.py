"""A run folder: the record that W&B, the log and the commands are views of."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import list_names
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.item_records import ItemColumns, read_columns, read_items, write_items
from aptbench_callback.store.lineage import (
    Attempt,
    Origin,
    Progress,
    Schedule,
    ancestry,
    find_parent,
    rolled_back,
)
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import (
    Evaluation,
    ItemRecord,
    Method,
    series_name,
)
from aptbench_callback.store.versioned import Stored

_PACKAGES = ("aptbench-callback", "torch", "transformers", "accelerate", "deepspeed")


class _PlannedRates(Stored):
    rates: list[tuple[int, float]]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spool = path / "spool"
        self.logs = path / "logs"
        self.unfinished = path / "unfinished"
        self._results = path / "results"
        self._read: dict[tuple[str, int], Evaluation | None] = {}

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
        found = map(Attempt.read_unless_damaged, self.path.glob("attempts/*/attempt.json"))
        return sorted(filter(None, found), key=lambda attempt: attempt.number)

    def model_folder(self, attempt: int) -> Path:
        """The tokenizer and config of a training attempt."""
        return self.path / "attempts" / str(attempt) / "model"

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
        progress = {a.number: self.progress(a.number) for a in earlier}
        # Had a launch that stamps its checkpoints written this one, there would be an origin.
        writers = [a for a in earlier if origin or not (stamps and a.stamps)]
        parent, parent_step = find_parent(writers, progress, start_step or 0, origin)
        number = max(progress, default=0) + 1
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
        attempt.write(self._attempt_file(number))
        return attempt

    def holds(self, launch_id: str) -> bool:
        """Opens one exact path, since a network file system may list a folder as it was."""
        try:
            return (
                Attempt.read(self._attempt_file(int(launch_id.split("-")[0]))).launch_id
                == launch_id
            )
        except (OSError, ValueError):
            return False

    def last_training(self) -> Attempt | None:
        return _last_training(self.attempts())

    def progress(self, attempt: int) -> Progress:
        path = self._attempt_file(attempt).with_name("progress.json")
        return (Progress.read_unless_damaged(path) if path.exists() else None) or Progress(step=0)

    def note_progress(self, attempt: int, progress: Progress) -> None:
        progress.write(self._attempt_file(attempt).with_name("progress.json"))

    def store_planned_rates(self, attempt: int, rates: Sequence[tuple[int, float]]) -> None:
        if rates:
            _PlannedRates(rates=list(rates)).write(self._rates_file(attempt))

    def planned_rates(self) -> list[tuple[int, float]]:
        """The learning rate at some steps, from 0 to the end of the newest launch's schedule.

        A resume may change the schedule, so each step has the rate of the launch that trained it.
        """
        attempts = self.attempts()
        training = _last_training(attempts)
        if not training or not (rates := self._rates_of(training.number)):
            return []
        _, *earlier = ancestry(attempts, training.number, rates[-1][0]).items()
        for number, until in earlier:
            if own := self._rates_of(number):
                rates = [r for r in own if r[0] < until] + [r for r in rates if r[0] >= until]
        return rates

    def withdraw(self, attempt: Attempt) -> None:
        """A launch that was refused must not roll anything back."""
        self._attempt_file(attempt.number).unlink(missing_ok=True)

    def write(self, evaluation: Evaluation, items: Iterable[ItemRecord] = ()) -> None:
        write_items(self._results / evaluation.name, list(items))
        evaluation.write(self._results / f"{evaluation.name}.json")

    def items(self, evaluation: Evaluation) -> list[ItemRecord]:
        return read_items(self._results / evaluation.name) if evaluation.status == "ok" else []

    def item_columns(self, evaluation: Evaluation) -> ItemColumns:
        return read_columns(self._results / evaluation.name)

    def result_names(self) -> set[str]:
        names = (name for name in list_names(self._results) if name.startswith("step-"))
        return {name.removesuffix(".json") for name in names if name.endswith(".json")}

    def result(self, name: str) -> Evaluation | None:
        path = self._results / f"{name}.json"
        return Evaluation.read_unless_damaged(path) if path.is_file() else None

    def stored_at(self, evaluation: Evaluation) -> float:
        return (self._results / f"{evaluation.name}.json").stat().st_mtime

    def forget_skip(self, name: str) -> None:
        if (result := self.result(name)) and result.status == "skipped":
            (self._results / f"{name}.json").unlink()

    def stored(self) -> list[Evaluation]:
        """Every result on disk, those that were rolled back too."""
        versions = [(p.name, p.stat().st_mtime_ns) for p in self._results.glob("step-*.json")]
        self._read = {
            version: self._read.get(version)
            or Evaluation.read_unless_damaged(self._results / version[0])
            for version in versions
        }
        return sorted(
            filter(None, self._read.values()), key=lambda result: (result.step, result.attempt)
        )

    def evaluations(self) -> list[Evaluation]:
        """The run as it stands, in step order: a step counts once in each series."""
        live = self._not_rolled_back()
        # A checkpoint that was written again has other weights.
        newest = {e.step: e.weights_id for e in live if e.weights_id and e.status != "skipped"}
        live = [e for e in live if e.weights_id in (None, newest.get(e.step, e.weights_id))]
        scored = {(e.step, e.series): e for e in live if e.status == "ok"}
        steps = {step for step, _ in scored}
        unscored = {e.step: e for e in live if e.step not in steps}
        return sorted([*scored.values(), *unscored.values()], key=lambda e: (e.step, e.attempt))

    def series_for(self, method: Method) -> str:
        return series_name(method, self._not_rolled_back())  # a replaced result keeps its name

    def _not_rolled_back(self) -> list[Evaluation]:
        stored, attempts = self.stored(), self.attempts()
        return [e for e in stored if not rolled_back(attempts, e.attempt, e.step)]

    def _attempt_file(self, number: int) -> Path:
        return self.model_folder(number).with_name("attempt.json")

    def _rates_file(self, number: int) -> Path:
        return self.model_folder(number).with_name("rates.json")

    def _rates_of(self, number: int) -> list[tuple[int, float]]:
        path = self._rates_file(number)
        return _PlannedRates.read(path).rates if path.is_file() else []


def _last_training(attempts: Sequence[Attempt]) -> Attempt | None:
    return next((a for a in reversed(attempts) if a.start_step is not None), None)


class Launch(NamedTuple):
    """A training job's hold on its run folder."""

    run: RunFolder
    attempt: Attempt
    lock: Lock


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
