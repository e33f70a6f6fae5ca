"""A run folder: the record that W&B, the log and the commands are views of."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.item_records import ItemColumns, read_columns, read_items, write_items
from aptbench_callback.store.lineage import find_parent, rolled_back
from aptbench_callback.store.results import (
    Attempt,
    Evaluation,
    ItemRecord,
    Method,
    Progress,
    Schedule,
    series_name,
)

_PACKAGES = ("aptbench-callback", "torch", "transformers", "accelerate", "deepspeed")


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
    ) -> Attempt:
        earlier = self.attempts()
        reached = {a.number: max(self.progress(a.number).step, a.start_step or 0) for a in earlier}
        number = max(reached, default=0) + 1
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            while not _create(self.model_folder(number).parent):
                number += 1
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UsageError(f"output_dir: cannot write {self.path}: {error.strerror}.") from error
        attempt = Attempt(
            number=number,
            start_step=start_step,
            parent=find_parent(earlier, reached, start_step or 0),
            window=window,
            settings=settings.model_dump(),
            schedule=schedule,
            versions=versions(),
        )
        attempt.write(self._attempt_file(number))
        return attempt

    def holds(self, attempt: int, started: str) -> bool:
        """Opens one exact path, since a network file system may list a folder as it was."""
        try:
            return Attempt.read(self._attempt_file(attempt)).started.isoformat() == started
        except (OSError, UsageError):
            return False

    def last_training(self) -> Attempt | None:
        return next((a for a in reversed(self.attempts()) if a.start_step is not None), None)

    def progress(self, attempt: int) -> Progress:
        path = self._attempt_file(attempt).with_name("progress.json")
        return (Progress.read_unless_damaged(path) if path.exists() else None) or Progress(step=0)

    def note_progress(self, attempt: int, progress: Progress) -> None:
        progress.write(self._attempt_file(attempt).with_name("progress.json"))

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
        stored, attempts = self.stored(), self.attempts()
        live = [e for e in stored if not rolled_back(attempts, e.attempt, e.step)]
        scored = {(e.step, e.series): e for e in live if e.status == "ok"}
        steps = {step for step, _ in scored}
        unscored = {e.step: e for e in live if e.step not in steps}
        return sorted([*scored.values(), *unscored.values()], key=lambda e: (e.step, e.attempt))

    def series_for(self, method: Method) -> str:
        return series_name(method, self.evaluations())

    def _attempt_file(self, number: int) -> Path:
        return self.model_folder(number).with_name("attempt.json")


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
