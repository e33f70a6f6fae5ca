"""Publishes each result to a W&B run once, at its own step, without disturbing the run's rows.

W&B drops a row that is logged with an earlier `step=`, and a row of our own moves its counter, so
that a script that passes `step=` loses its next row. So results have their own axis, and each is
attached to the script's next row. One row takes one result: a second would overwrite it.
"""

import math
import sys
import time
from collections import deque
from concurrent.futures import Future, wait
from threading import Lock
from typing import Any
from urllib.parse import quote

from pydantic import Field

from aptbench_callback.base.errors import describe
from aptbench_callback.base.files import Stored
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.store.questions import read_questions, shortened
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.base import AXIS, Tracker, TrackerContext, deserves_a_chart, to_row
from aptbench_callback.trackers.samples import bits_per_byte, correct, sample

NAME = "aptbench_samples/answers"
_ROWS, _CELL_CHARACTERS = 34, 2000
_COLUMNS = ["step", "task", "row", "question", "gold", "output", "correct", "bits_per_byte"]
_ANSWER_WITHIN_S, _ANSWER_AT_END_WITHIN_S = 0.5, 10.0
# Asking for W&B's counter is a round trip to its service, so not every fast step does.
_ASK_EVERY_S = 2.0


class Ledger(Stored):
    entity: str | None
    project: str | None
    run_id: str
    published: list[str] = Field(default_factory=list)


class Ledgers:
    """Read once, and written in the background, since their user may be the training thread."""

    def __init__(self, run: RunFolder) -> None:
        self._folder = run.path / "published"
        paths = sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        self._by_id = {one.run_id: one for one in map(Ledger.read_unless_damaged, paths) if one}
        self._writing, self._saves = Lock(), list[Future[None]]()
        self._unsaved: set[str] = set()

    @property
    def latest(self) -> Ledger | None:
        return next(reversed(self._by_id.values()), None)

    def of(self, wandb_run: Any) -> Ledger:
        entity, project = wandb_run.entity or None, wandb_run.project or None
        fresh = Ledger(entity=entity, project=project, run_id=wandb_run.id)
        return self._by_id.setdefault(wandb_run.id, fresh)

    def save(self, ledger: Ledger) -> None:
        """One write serves all the calls that came while it waited."""

        def write() -> None:
            with self._writing:
                self._unsaved.discard(ledger.run_id)
                ledger.write(self._folder / f"{quote(ledger.run_id, safe='')}.json")

        if ledger.run_id not in self._unsaved:
            self._unsaved.add(ledger.run_id)
            self._saves = [*(save for save in self._saves if not save.done()), in_background(write)]

    def wait(self, timeout_s: float) -> None:
        for save in wait(self._saves, timeout_s).done:
            save.result()


class SampleTable:
    """It goes in the summary, where it takes no row of the history and replaces the one before."""

    def __init__(self, wandb_run: Any, run: RunFolder, suffix: str) -> None:
        self._wandb_run, self._run, self._name = wandb_run, run, NAME + suffix
        self._waiting: Evaluation | None = None
        self._sending: Future[None] | None = None

    def offer(self, evaluation: Evaluation) -> None:
        if evaluation.status == "ok":
            self._waiting = evaluation

    def advance(self) -> None:
        if self._waiting and (self._sending is None or self._sending.done()):
            evaluation, self._waiting = self._waiting, None
            self._sending = in_background(lambda: self._send(evaluation))  # it touches files

    def flush(self, timeout_s: float) -> None:
        for _ in range(2):  # the one being sent, and the one that waits
            self.advance()
            wait([self._sending] if self._sending else [], timeout_s)

    def _send(self, evaluation: Evaluation) -> None:
        import wandb

        try:
            questions = read_questions(self._run, evaluation)
            rows = [
                [
                    *(evaluation.step, record.task, record.row, questions.of(record)),
                    *(
                        shortened(text or "", _CELL_CHARACTERS)
                        for text in (record.gold, record.output)
                    ),
                    *(correct(record), bits_per_byte(record)),
                ]
                for record in sample(self._run.items(evaluation), _ROWS)
            ]
            self._wandb_run.summary[self._name] = wandb.Table(_COLUMNS, rows)
        except Exception as error:
            message = f"W&B did not take the table of sample items: {describe(error)}"
            warn_once(message, cause=f"{self._run.path} samples")


class WandbTracker(Tracker):
    """Follows the W&B run that the script has open, which may start late or change."""

    name = "W&B"

    def __init__(self, context: TrackerContext) -> None:
        self._context, self._ledgers = context, Ledgers(context.run)
        # Trainer passes no `step=`, and callbacks beside it pass Trainer's step if any.
        self._has_free_rows = "wandb" in context.reports_to
        self._results: list[tuple[Evaluation, dict[str, float]]] = []
        self._given = 0  # of those, how many the writer has
        self._alert: str | None = None
        self._writer: RunWriter | None = None

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        self._results.append((evaluation, health))

    def alert(self, reason: str) -> None:
        self._alert = reason

    def advance(self, step: int) -> None:
        if writer := self._updated_writer():
            writer.advance(step if self._has_free_rows else 0)

    def close(self) -> None:
        if writer := self._updated_writer():
            writer.flush(math.inf if self._has_free_rows else 0)

    def _updated_writer(self) -> "RunWriter | None":
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # never imported for the user
        if wandb_run is None or wandb_run.disabled:
            return None
        if self._writer is None or self._writer.wandb_run is not wandb_run:
            run, suffix = self._context.run, self._context.suffix
            self._writer, self._given = RunWriter(wandb_run, run, self._ledgers, suffix), 0
        for evaluation, health in self._results[self._given :]:
            self._writer.add(evaluation, health)
        self._given = len(self._results)
        if self._alert:
            wandb_run.alert(title="APTBench's stop rule has fired", text=self._alert, level="WARN")
            self._alert = None
        return self._writer


class RunWriter:
    def __init__(self, wandb_run: Any, run: RunFolder, ledgers: Ledgers, suffix: str = "") -> None:
        self._samples, self._suffix = SampleTable(wandb_run, run, suffix), suffix
        self.wandb_run, self._ledgers = wandb_run, ledgers
        self._ledger = ledgers.of(wandb_run)
        ledgers.save(self._ledger)
        self._queue: deque[tuple[Evaluation, dict[str, float]]] = deque()
        self._known = set(self._ledger.published)
        self._defined: set[str] = set()
        self._attached: tuple[Evaluation, int] | None = None  # with W&B's counter at the time
        self._asked: Future[int] | None = None
        self._asked_at = 0.0

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> bool:
        """False if the W&B run has it already."""
        if _entry(evaluation) in self._known:
            return False
        self._known.add(_entry(evaluation))
        self._queue.append((evaluation, health))
        self._samples.offer(evaluation)
        return True

    def advance(self, free_below: float) -> None:
        """`free_below`: while W&B's counter is under this, the script logs no `step=` that low."""
        self._samples.advance()
        if self._queue or time.monotonic() - self._asked_at > _ASK_EVERY_S:
            self._drain(free_below, _ANSWER_WITHIN_S, at_end=False)

    def flush(self, free_below: float) -> None:
        """Sends all that is left. Unless rows are free, W&B's `finish` commits the last."""
        self._drain(free_below, _ANSWER_AT_END_WITHIN_S, at_end=True)
        self._settle()
        self._ledgers.wait(_ANSWER_AT_END_WITHIN_S)
        self._samples.flush(_ANSWER_AT_END_WITHIN_S)

    def _drain(self, free_below: float, patience_s: float, *, at_end: bool) -> None:
        while self._queue or self._attached:
            counter = self._counter(patience_s)
            if self._attached and counter == self._attached[1]:
                if counter >= free_below and not (at_end and self._queue):
                    return
                self.wandb_run.log({}, commit=True)
                self._settle()
                continue
            self._settle()
            if self._queue:
                self._send(*self._queue[0])
                self._attached = self._queue.popleft()[0], counter

    def _settle(self) -> None:
        if self._attached:
            self._ledger.published.append(_entry(self._attached[0]))
            self._attached = None
            self._ledgers.save(self._ledger)

    def _counter(self, patience_s: float) -> int:
        if self.wandb_run.settings.mode == "shared":
            return -1  # it has no counter and takes no `step=`, so rows of our own do no harm
        if self._asked is None or self._asked.done():
            self._asked = in_background(lambda: self.wandb_run.step)  # which can block for 30 s
            self._asked_at = time.monotonic()
            if wait([self._asked], patience_s).done:
                return self._asked.result()
        raise TimeoutError("its service does not answer")

    def _send(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        row, suffix = to_row(evaluation, health), self._suffix
        # Key by key: Trainer binds `*` to its own step, and only an exact name is sure to win.
        for key in row.keys() - self._defined:
            self.wandb_run.define_metric(
                key + suffix,
                step_metric=None if key == AXIS else AXIS + suffix,
                hidden=not deserves_a_chart(key),
            )
        self._defined |= row.keys()
        if evaluation.method:
            described = {f"aptbench{evaluation.series}{suffix}": evaluation.method.model_dump()}
            self.wandb_run.config.update(described, allow_val_change=True)
        self.wandb_run.log({key + suffix: value for key, value in row.items()}, commit=False)


def _entry(evaluation: Evaluation) -> str:
    return f"{evaluation.name}.{evaluation.status}"
