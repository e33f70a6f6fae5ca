"""Rank 0's part during training: it runs the queue and the sidecar, and publishes results.

A thread of its own does all the waiting on files. What the training thread calls touches none.
"""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.evaluation.annotate import standing_stop
from aptbench_callback.sidecar.queue import Change, Scores, SnapshotQueue, Unscored
from aptbench_callback.sidecar.supervisor import Job, Supervisor
from aptbench_callback.stats.stopping import rule_of
from aptbench_callback.store.lineage import Progress
from aptbench_callback.store.lock import Lock
from aptbench_callback.store.results import Checkpoint, Evaluation, StopDecision
from aptbench_callback.store.run_folder import LogRow, append_log
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.trackers.registry import Trackers
from aptbench_callback.weights.sizing import Sizing

# Training waits this long for the sidecar to check the settings. Later refusals are warnings.
_START_WAIT_S = 120
_BUSY_POLL_S, _IDLE_POLL_S, _NOTE_EVERY_S = 0.05, 1.0, 5.0
_LONGEST_TICK_S = 60
_STEPS_TO_WATCH = 10
_MOST_UNWRITTEN_LOG_ROWS = 100_000


class Coordinator:
    def __init__(
        self, job: Job, step: int, lock: Lock, sizing: Sizing, log_to: TrackerContext
    ) -> None:
        """`lock` is the training job's hold on its run folder."""
        self._job, self._lock, self._sizing = job, lock, sizing
        self._run, self._settings = log_to.run, job.settings
        self._results: deque[Evaluation] = deque()
        self._log_rows: deque[LogRow] = deque(maxlen=_MOST_UNWRITTEN_LOG_ROWS)
        scores: Scores = "none" if job.settings.mode == "export" else "newest"
        timeout_s = job.settings.sidecar.timeout_s
        self.queue = SnapshotQueue(self._run, self._results.append, scores, timeout_s, job.attempt)
        self._supervisor = Supervisor(job, self.queue, in_training=True)
        self.trackers = Trackers(log_to)
        self.stop_reason: str | None = None
        self._training_waits = False
        self._step = self._noted_step = step
        self._free_bytes = shutil.disk_usage(job.run).free
        self._why_unscored: str | None = None
        self._is_replaced = False
        self._noted_at = self._ticked_at = 0.0
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="aptbench", daemon=True)

    def start(self, model: Any, is_training: Callable[[], bool]) -> None:
        """Raises the sidecar's refusal of the model or the settings."""
        path, settings = self._run.path, self._settings
        self._is_training, stop = is_training, standing_stop(settings, self._run)
        needed = self._sizing.most_bytes(settings) + self._sizing.reserve_bytes(settings)
        if settings.merge and self._free_bytes < needed and not self._run.merge.exists():
            logger.warning(
                f"With merge={settings.merge}, snapshots and min_free_gb may take "
                f"{needed / 1e9:.3g} GB, and {path} has less. Steps then go unscored."
            )
        try:
            if self._settings.mode == "export":
                logger.info(f"Exporting only. Score with `aptbench watch {path}`.")
            elif not self.queue.lock.acquire():
                logger.warning(
                    f"Another job is scoring {path}. Until that one ends, this one only exports, "
                    "and logs its results."
                )
            # The leak check needs its probes before the first batch.
            patience_s = 0.8 * self._settings.sidecar.timeout_s if self._settings.leaks else 0
            self._supervisor.wait_until_ready(max(_START_WAIT_S, patience_s))
            for evaluation in self._run.evaluations():
                self.trackers.add(evaluation, evaluation.health, earlier=True)
            self._batches = _BatchLengthCheck(model, self._job.max_context)
        except BaseException:
            self._supervisor.close()
            self.queue.close()
            raise
        self._note_stop(stop)
        self._ticked_at = time.monotonic()
        self._thread.start()

    @property
    def busy(self) -> bool:
        """Whether waiting would bring a result."""
        working = self._lock.held and self._is_working()
        return working and self.queue.scoring and not self.queue.settled

    def refusal(self, *, last: bool) -> Unscored | None:
        """Why a step that is due now should get no snapshot."""
        if not (self._lock.held and self._is_working()):
            why = "cannot be used" if self._lock.held else "now belongs to another launch"
            # The queue cannot report it.
            warn_once(f"{self._run.path} {why}, so training goes on without evaluations.")
            return Unscored("failed", f"The run folder {why}.")
        if self.queue.scoring and self._supervisor.gave_up:
            return Unscored("failed", self._supervisor.gave_up)
        size, reserve = self._sizing.snapshot_bytes, self._sizing.reserve_bytes(self._settings)
        if self._free_bytes < size + reserve:
            return Unscored(
                "failed",
                f"The disk is too full: a snapshot needs {size / 1e9:.3g} GB, and must leave "
                f"{reserve / 1e9:.3g} GB for the run's next checkpoint (min_free_gb).",
            )
        room = self._settings.export_limit_gb * 1e9 / size - (self._settings.merge or 0)
        return self.queue.refusal(room, last=last)

    def set_waiting(self, training_waits: bool) -> None:
        self._training_waits = training_waits

    def post(self, checkpoint: Checkpoint, change: Change) -> None:
        self.queue.post(checkpoint, change)
        self._wake.set()

    def note(self, row: LogRow) -> None:
        self._log_rows.append(row)

    def publish(self, step: int, time_share: float) -> None:
        """Hands new results to the trackers, which are not safe to call from another thread."""
        if step != self._step:
            self._batches.after_step()
        self._step = step
        while self._results:
            evaluation = self._results.popleft()
            health = {"lag_steps": step - evaluation.step, "time_share": time_share}
            self.trackers.add(evaluation, evaluation.health | health)
            self._note_stop(evaluation.stop)
        self.trackers.advance(step)

    def stop(self, why_unscored: str | None = None) -> None:
        """A reason says that training has ended. It is recorded for what is still unscored."""
        self._batches.conclude()
        self._why_unscored = why_unscored
        self._stopping.set()
        self._wake.set()
        self._thread.join(_LONGEST_TICK_S)

    def _note_stop(self, stop: StopDecision | None) -> None:
        # A snapshot left by an earlier launch is judged by that launch's rule, which may be gone.
        if stop and stop.settings == rule_of(self._settings) and not self.stop_reason:
            self.stop_reason = stop.reason
            self.trackers.alert(stop.reason)
            if self._settings.early_stop.warn_only:
                logger.warning(f"{stop.reason} Training goes on (early_stop.warn_only).")

    def _is_working(self) -> bool:
        """Not while the file system fails or does not answer, once that has lasted."""
        silence = time.monotonic() - self._ticked_at
        return self._thread.is_alive() and silence < max(self.queue.timeout_s, _LONGEST_TICK_S)

    def _work(self) -> None:
        while not self._stopping.is_set() and not self._is_replaced and self._is_training():
            self._wake.clear()
            work = self._tick if self._lock.held else self._take_folder_back
            hurry = self._try(work) and self.busy
            self._wake.wait(_BUSY_POLL_S if hurry else _IDLE_POLL_S)
        self._supervisor.close()
        self._try(lambda: self.queue.close(self._why_unscored))
        self._take_notes(Progress(step=self._step, ended=self._why_unscored is not None))
        self._lock.release()

    def _try(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            message = f"Cannot use {self._run.path}, and training goes on: {describe(error)}"
            warn_once(message, cause=f"{self._run.path} {type(error)}")
            return False
        self._ticked_at = time.monotonic()
        return True

    def _take_folder_back(self) -> None:
        """This job stood still, and another launch took over. One that has trained keeps it."""
        run, attempt, lock = self._run, self._job.attempt, self._lock
        try:
            lock.try_acquire()  # first, so that the other can take no step after the look
            self._is_replaced = run.has_trained_since(attempt)
            if lock.held and not self._is_replaced:
                run.take_back(attempt)
                logger.info(f"The other launch never trained, so evaluations go on in {run.path}.")
        except BaseException:
            lock.release()
            raise

    def _tick(self) -> None:
        now, supervisor = time.monotonic(), self._supervisor
        # Before a snapshot is scored too, since the stop rules read the log.
        if now - self._noted_at > _NOTE_EVERY_S or self.queue.has_news:
            self._take_notes(Progress.under_way(self._step, self._step - self._noted_step))
            self._noted_at, self._free_bytes = now, shutil.disk_usage(self._run.path).free
        supervisor.tick(training_waits=self._training_waits)
        while supervisor.gave_up and (checkpoint := self.queue.next_to_score()):
            self.queue.post(checkpoint, Unscored("failed", supervisor.gave_up))

    def _take_notes(self, progress: Progress) -> None:
        with suppress(OSError):  # a full disk is reported where it costs a result
            if rows := [self._log_rows.popleft() for _ in range(len(self._log_rows))]:
                append_log(self._run, self._job.attempt, rows)
            if progress.step != self._noted_step or progress.at_most is None:
                self._run.note_progress(self._job.attempt, progress)
                self._noted_step = progress.step


class _BatchLengthCheck:
    """Warns if the context reaches positions that training never does.

    It looks at shapes as they reach the model: drawing a batch of its own would change the run.
    """

    def __init__(self, model: Any, max_context: int) -> None:
        self._max_context, self._longest, self._steps = max_context, 0, 0
        self._hook = model.register_forward_pre_hook(self._see, with_kwargs=True)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == _STEPS_TO_WATCH:
            self.conclude()

    def conclude(self) -> None:
        self._hook.remove()
        # One short is a batch that was shifted against its labels.
        if 0 < self._longest < self._max_context - 1:
            logger.warning(
                f"Training batches hold up to {self._longest:,} tokens, but prompts may reach "
                f"{self._max_context:,}. Unless the model was trained that long before, those "
                f"positions are untrained and the scores too low: lower max_context to match."
            )
        self._longest = 0

    def _see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():  # a side effect here would change the compiled graph
            return
        inputs = kwargs.get("input_ids", args[0] if args else None)
        if module.training and isinstance(inputs, torch.Tensor) and inputs.dim() == 2:
            self._longest = max(self._longest, inputs.shape[1])
