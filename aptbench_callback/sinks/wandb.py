"""Publishes each result to a W&B run once, at its own step, without disturbing the run's rows.

W&B drops a row that is logged with an earlier `step=`, and a row of our own moves its counter, so
that a script that passes `step=` loses its next row. So results have their own axis, and each rides
along with the script's next row. Only one can ride at a time: a second would overwrite it.
"""

from collections import deque
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import Field

from aptbench_callback.records.results import Evaluation
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.records.stored import Stored
from aptbench_callback.scoring.keys import UNREADABLE, is_headline

AXIS = "aptbench/step"


class Ledger(Stored):
    """What one W&B run has been given."""

    entity: str | None
    project: str | None
    run_id: str
    published: list[str] = Field(default_factory=list)


def ledger_path(run: RunFolder, run_id: str) -> Path:
    return run.path / "published" / f"{quote(run_id, safe='')}.json"


def last_ledger(run: RunFolder) -> Ledger | None:
    paths = sorted(run.path.glob("published/*.json"), key=lambda path: path.stat().st_mtime_ns)
    return Ledger.read(paths[-1]) if paths else None


def ledger_entry(evaluation: Evaluation) -> str:
    return f"{evaluation.name}.{evaluation.status}"


def to_row(evaluation: Evaluation, health: dict[str, float]) -> dict[str, float]:
    row: dict[str, float] = {AXIS: evaluation.step}
    if evaluation.tokens is not None:
        row["aptbench/tokens"] = evaluation.tokens
    for key, score in evaluation.scores.items():
        name = key + evaluation.series
        if key == UNREADABLE:
            row[f"aptbench_health/{name}"] = score.value
        elif not is_headline(key):
            row[f"aptbench_tasks/{name}"] = score.value
        else:
            row[f"aptbench/{name}"] = score.value
            row[f"aptbench_coverage/{name}_rows"] = score.scored / score.total
            if score.parts:
                share = len(score.parts) / len([*score.parts, *score.missing])
                row[f"aptbench_coverage/{name}_tasks"] = share
            for end in ("low", "high", "chance"):
                if (bound := getattr(score, end)) is not None:
                    row[f"aptbench_intervals/{name}_{end}"] = bound
    health = health | {status: evaluation.status == status for status in ("failed", "skipped")}
    return row | {f"aptbench_health/{name}": float(value) for name, value in health.items()}


class WandbSink:
    def __init__(self, wandb_run: Any, run: RunFolder) -> None:
        self.wandb_run = wandb_run
        self._path = ledger_path(run, wandb_run.id)
        self._ledger = Ledger(
            entity=wandb_run.entity or None, project=wandb_run.project or None, run_id=wandb_run.id
        )
        if self._path.exists():
            self._ledger = Ledger.read(self._path)
        self._ledger.write(self._path)
        self._queue: deque[tuple[Evaluation, dict[str, float]]] = deque()
        self._known = set(self._ledger.published)
        self._defined: set[str] = set()
        self._riding: tuple[Evaluation, int] | None = None  # with W&B's counter at the time

    def has(self, evaluation: Evaluation) -> bool:
        return ledger_entry(evaluation) in self._known

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        if not self.has(evaluation):
            self._known.add(ledger_entry(evaluation))
            self._queue.append((evaluation, health))

    def advance(self, free_below: float) -> None:
        """`free_below`: while W&B's counter is under this, the script logs no `step=` that low."""
        while self._queue or self._riding:
            counter = self._counter()
            if self._riding and counter == self._riding[1]:
                if counter >= free_below:
                    return
                self.wandb_run.log({}, commit=True)
                counter = self._counter()
            self.settle()
            if self._queue:
                self._send(*self._queue[0])
                self._riding = self._queue.popleft()[0], counter

    def flush(self) -> None:
        """Sends all that is left. The last result still rides, and `finish` commits it."""
        while self._queue:
            if self._riding and self._counter() == self._riding[1]:
                self.wandb_run.log({}, commit=True)
            self.advance(free_below=0)
        self.settle()

    def settle(self) -> None:
        if self._riding:
            self._ledger.published.append(ledger_entry(self._riding[0]))
            self._riding = None
            self._ledger.write(self._path)

    def _counter(self) -> int:
        # A shared run has no counter, and takes no `step=`, so rows of our own do no harm.
        return -1 if self.wandb_run.settings.mode == "shared" else self.wandb_run.step

    def _send(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        row = to_row(evaluation, health)
        # Key by key: Trainer binds `*` to its own step, and only an exact name is sure to win.
        for key in row.keys() - self._defined:
            is_axis = key in (AXIS, "aptbench/tokens")
            self.wandb_run.define_metric(
                key, step_metric=None if key == AXIS else AXIS, hidden=is_axis
            )
        self._defined |= row.keys()
        if evaluation.method:
            described = {f"aptbench{evaluation.series}": evaluation.method.model_dump()}
            self.wandb_run.config.update(described, allow_val_change=True)
        self.wandb_run.log(row, commit=False)
