"""One training run, on every rank. The callback and the monitor both drive this."""

import atexit
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import in_background
from aptbench_callback.config.settings import DEFAULT_EVERY_STEPS, Settings
from aptbench_callback.sidecar.queue import Unscored
from aptbench_callback.store.lineage import Origin
from aptbench_callback.store.results import Checkpoint
from aptbench_callback.store.run_folder import LogRow
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.training.distributed import Ranks, wait_while
from aptbench_callback.training.exporter import Exporter
from aptbench_callback.training.leak_check import LeakCheck
from aptbench_callback.training.startup import RunContext, TrainerInfo, open_run

_WRITER_WAIT_AT_EXIT_S = 10
# Asking whether to stop makes every rank wait for its device, so not every step does.
_STEPS_BETWEEN_POLLS = 10
_FIRST_WAIT_MESSAGE_S, _LATER_WAIT_MESSAGES_S = 10, 60
_STILL_WRITING = Unscored("skipped", "The previous snapshot was still being written.")


class SnapshotSchedule:
    def __init__(self, settings: Settings, step: int, tokens: int | None) -> None:
        self._settings = settings
        self.step, self.tokens = self._position(step, tokens)
        self._done_with: int | None = None

    def is_due_at_start(self) -> bool:
        """A resume knows only the tokens of the average step."""
        if not self.step:
            return True
        return self._passed_a_multiple(
            self.step - 1, self.tokens and self.tokens - self.tokens // self.step
        )

    def advance(self, step: int, tokens: int | None) -> bool:
        """Whether a snapshot is due at this step."""
        before = self.step, self.tokens
        self.step, self.tokens = self._position(step, tokens)
        return self._passed_a_multiple(*before)

    def note_snapshot(self, *, exported: bool, last: bool) -> None:
        """A step that was refused gets another try if it turns out to be the last."""
        if exported or last:
            self._done_with = self.step

    @property
    def lacks_last_snapshot(self) -> bool:
        return self._done_with != self.step

    def _passed_a_multiple(self, step: int, tokens: int | None) -> bool:
        if interval := self._settings.every_tokens:
            return (self.tokens or 0) // interval > (tokens or 0) // interval
        interval = self._settings.every_steps or DEFAULT_EVERY_STEPS
        return self.step // interval > step // interval

    def _position(self, step: int, tokens: int | None) -> tuple[int, int | None]:
        if tokens is None and self._settings.tokens_per_step:
            tokens = step * self._settings.tokens_per_step
        if tokens is None and self._settings.every_tokens:
            raise UsageError(
                "every_tokens needs a token count. Set tokens_per_step, or turn on Trainer's "
                "include_num_input_tokens_seen, or give the monitor start_tokens and each step's "
                "total."
            )
        return int(step), None if tokens is None else int(tokens)


class Session:
    """All ranks must make the same calls, with the same steps and tokens."""

    @classmethod
    def start(
        cls, settings: Settings, trainer: TrainerInfo, step: int, tokens: int | None
    ) -> "Session | None":
        """None if a fault that is not the user's mistake keeps the run from being evaluated."""
        started, schedule = time.monotonic(), SnapshotSchedule(settings, step, tokens)
        context = open_run(settings, trainer, step)
        return cls(context, trainer, schedule, started) if context else None

    def __init__(
        self, context: RunContext, trainer: TrainerInfo, schedule: SnapshotSchedule, started: float
    ) -> None:
        self.context, self._settings = context, context.settings
        self._coordinator, self._ranks = context.coordinator, Ranks()
        self._trainer, self._schedule = trainer, schedule
        self._started, self._spent = started, time.monotonic() - started
        self._entered: float | None = None
        self._polled_at: int | None = None
        self.should_stop = False  # the same on all ranks
        self._closed = False
        self._leaks: LeakCheck | None = None
        model, optimizer, ranks = trainer.model, trainer.optimizer, self._ranks
        self._exporter = Exporter(
            model, ranks, gathers=context.gathers, optimizer=optimizer, dtype=context.dtype
        )
        self._exported = self._checkpoint()  # the newest that was not refused
        atexit.register(self.close)
        with self._timed():
            if self._settings.leaks:
                self._leaks = LeakCheck(model, context.run, context.attempt, schedule.step, ranks)
            if context.has_start:
                schedule.note_snapshot(exported=True, last=False)
            elif schedule.is_due_at_start():
                self._take(last=False)

    def continued_at(self, step: int, tokens: int | None) -> "Session | None":
        """Itself, unless the loop has gone back to earlier weights. That is a new launch."""
        if step >= self._schedule.step:
            return self
        self.close()
        origin = Origin(self.context.launch_id, step - 1)
        try:
            return self.start(self._settings, replace(self._trainer, origin=origin), step, tokens)
        except UsageError as error:
            logger.warning(f"Nothing more will be evaluated, and training goes on: {error}")
            return None

    def after_step(self, step: int, tokens: int | None, *, last: bool = False) -> None:
        if step == self._schedule.step:
            return
        with self._timed():
            if self._leaks:
                self._leaks.after_step(step)
            if due := self._schedule.advance(step, tokens) or last:
                self._take(last=last)
            self._publish()
            if not last:
                self._poll_stop_rule(now=due)

    def note(self, loss: Any, learning_rate: Any) -> None:
        """For the report, and for the futility rule. Needed on rank 0 only."""
        if self._coordinator:
            step, tokens = self._schedule.step, self._schedule.tokens
            with suppress(ValueError):  # another callback may have made the entries into anything
                loss, learning_rate = _on_this_rank(loss), _on_this_rank(learning_rate)
                row = LogRow(step=step, tokens=tokens, loss=loss, learning_rate=learning_rate)
                self._coordinator.note(row)

    def store_findings(self) -> None:
        """Beside a checkpoint, so that a resume from it has lost none of the leak check's."""
        if leaks := self._leaks:  # on a thread, as the copy would wait behind a stuck collective
            wait([in_background(lambda: leaks.findings()())], _WRITER_WAIT_AT_EXIT_S)

    def take_last(self) -> None:
        """For a run that ends at a step that it did not announce as its last."""
        if self._schedule.lacks_last_snapshot:
            with self._timed():
                self._take(last=True)

    def finish(self) -> None:
        """Waits, on all ranks and for a limited time, for what is still being written or scored."""
        limit = self._settings.sidecar.final_wait_s
        with self._timed():
            self._wait_for_writers()
            self._wait(self._is_scoring, limit, f"the last evaluation, for up to {limit:g} s")
            self.close(
                f"No result came within {limit:g} s of the last step (sidecar.final_wait_s). "
                f"`aptbench watch {self.context.run.path}` scores what is left."
            )

    def close(self, why_unscored: str | None = None) -> None:
        """Makes no collective, so it is safe after an exception on one rank.

        A reason says that training has ended, and will not be resumed.
        """
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self.store_findings()
        if self._leaks:
            self._leaks.close()
        self._exporter.close(_WRITER_WAIT_AT_EXIT_S)
        if self._coordinator:
            self._coordinator.stop(why_unscored)
            self._publish()
            self._coordinator.trackers.close()

    def _take(self, *, last: bool) -> None:
        coordinator, checkpoint, paused_at = self._coordinator, self._checkpoint(), time.monotonic()
        if last or self._settings.blocks:
            self._wait_for_writers()
        refusal = coordinator.refusal(last=last) if coordinator else None
        refused = any(self._agree(self._exporter.busy, refusal is not None))
        self._schedule.note_snapshot(exported=not refused, last=last)
        if coordinator:
            coordinator.post(checkpoint, (refusal or _STILL_WRITING) if refused else "due")
        if refused:
            return
        if self._settings.sidecar.share and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        self._exported = checkpoint
        snapshot = Snapshot.of(self.context.run.spool, checkpoint)
        if self.context.gathers:  # then only rank 0 has a writer
            self.store_findings()
        findings = self._leaks.findings() if self._leaks else lambda: None
        self._exporter.export(snapshot, checkpoint, paused_at, findings)
        if self._settings.blocks:  # with no limit: the supervisor ends a hang
            self._wait(self._is_scoring, math.inf, f"the evaluation of step {checkpoint.step}")

    def _poll_stop_rule(self, *, now: bool) -> None:
        rule, step = self._settings.early_stop, self._schedule.step
        if not rule.rule or rule.warn_only or self.should_stop:
            return
        if now or self._polled_at is None or step - self._polled_at >= _STEPS_BETWEEN_POLLS:
            self._polled_at = step
            reason = self._coordinator.stop_reason if self._coordinator else None
            self.should_stop = bool(self._agree(reason is not None)[0])
            if reason:
                logger.warning(f"Training stops at step {step}. {reason}")

    def _is_scoring(self) -> bool:
        return self._coordinator is not None and self._coordinator.busy

    def _wait_for_writers(self) -> None:
        limit = self._settings.sidecar.timeout_s
        self._wait(lambda: self._exporter.busy, limit, "a snapshot to be written")

    def _wait(self, waiting: Callable[[], bool], limit_s: float, what: str) -> None:
        started = time.monotonic()
        tell_at = started + _FIRST_WAIT_MESSAGE_S

        def anyone_waits() -> int:
            nonlocal tell_at
            if self._coordinator and (now := time.monotonic()) > tell_at:
                tell_at = now + _LATER_WAIT_MESSAGES_S
                logger.info(f"Training is waiting for {what} ({now - started:.0f} s so far).")
            return self._agree(waiting() and time.monotonic() - started < limit_s)[0]

        if self._coordinator:
            self._coordinator.set_waiting(True)
        wait_while(anyone_waits)
        if self._coordinator:
            self._coordinator.set_waiting(False)

    def _agree(self, *flags: int) -> list[int]:
        """One all-reduce. It also tells rank 0 of an export that failed and could leave no word."""
        failure = self._exporter.take_failure()
        *agreed, failed = self._ranks.all_reduce_max(*flags, failure is not None)
        if failed:
            reason = next(filter(None, self._ranks.all_gather_json(failure)))
            if self._coordinator:
                self._coordinator.post(self._exported, Unscored("failed", reason))
        return agreed

    def _publish(self) -> None:
        if self._coordinator:
            now = time.monotonic()
            spent = self._spent + (now - self._entered if self._entered else 0)
            self._coordinator.publish(self._schedule.step, spent / (now - self._started))

    def _checkpoint(self) -> Checkpoint:
        schedule = self._schedule
        return Checkpoint(step=schedule.step, attempt=self.context.attempt, tokens=schedule.tokens)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._entered = entered = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - entered
            self._entered = None


def _on_this_rank(number: Any) -> Any:
    """Reading a DTensor may start a collective, which no other rank would join."""
    if isinstance(number, DTensor):
        is_whole = all(placed.is_replicate() for placed in number.placements)
        number = number.to_local() if is_whole else None
    return number.detach() if isinstance(number, torch.Tensor) else number
