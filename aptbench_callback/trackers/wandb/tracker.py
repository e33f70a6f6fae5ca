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
from typing import Any

from aptbench_callback.base.processes import in_background
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.base import Tracker, TrackerContext
from aptbench_callback.trackers.metrics import AXIS, deserves_a_chart, to_row
from aptbench_callback.trackers.wandb.published import Ledgers
from aptbench_callback.trackers.wandb.samples import SampleTable

_ANSWER_WITHIN_S, _ANSWER_AT_END_WITHIN_S = 0.5, 10.0
# Asking for W&B's counter is a round trip to its service, so not every fast step does.
_ASK_EVERY_S = 2.0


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
