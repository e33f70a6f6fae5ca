"""One training run, as every rank lives it. The callback and the monitor both drive this."""

import atexit
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import Checkpoint, Evaluation
from aptbench_callback.store.spool import Snapshot
from aptbench_callback.store.training_log import LogRow
from aptbench_callback.training.batch_length import BatchLengthCheck
from aptbench_callback.training.distributed import Ranks, wait_while
from aptbench_callback.training.exporter import Exporter
from aptbench_callback.training.opening import RunContext, open_run
from aptbench_callback.training.schedule import Position, is_due
from aptbench_callback.training.trainer_info import TrainerInfo
from aptbench_callback.weights.shards import unwrap

_WRITER_WAIT_AT_EXIT_S = 10
# Asking whether to stop makes every rank wait for its device, so not every step does.
_STEPS_BETWEEN_POLLS = 10


def start_session(
    settings: Settings,
    model: Any,
    tokenizer: Any,
    step: int,
    tokens: int | None,
    host: TrainerInfo,
) -> "Session | None":
    """None if a fault that is not the user's mistake keeps the run from being evaluated."""
    started = time.monotonic()
    if settings.every_tokens and tokens is None and not settings.tokens_per_step:
        raise UsageError(
            "every_tokens needs a token count. Set tokens_per_step, or turn on Trainer's "
            "include_num_input_tokens_seen, or give the monitor start_tokens and each step's total."
        )
    ranks = Ranks()
    opening = open_run(settings, model, tokenizer, step, ranks, host)
    if opening is None:
        return None
    session = Session(settings, model, ranks, opening, started)
    session.begin(step, tokens)
    return session


class Session:
    """All ranks must make the same calls, with the same steps and tokens."""

    def __init__(
        self,
        settings: Settings,
        model: Any,
        ranks: Ranks,
        opening: RunContext,
        started: float,
    ) -> None:
        self._settings, self._ranks, self._opening = settings, ranks, opening
        self._lead = opening.lead
        self._exporter = Exporter(model, ranks, gathers=opening.gathers)
        self._started, self._spent = started, time.monotonic() - started
        self._entered: float | None = None
        self._now = Position(0, None)
        self._taken: Checkpoint | None = None  # the newest step that was due
        self._exported = self._checkpoint()  # the newest that was not refused
        self._closed = False
        self._polled_at: int | None = None
        self.should_stop = False  # the same on all ranks
        if lead := self._lead:
            self._batches = BatchLengthCheck(unwrap(model), lead.window)
        atexit.register(self.close)

    def begin(self, step: int, tokens: int | None) -> None:
        with self._timed():
            self._now = self._position(step, tokens)
            if self._opening.has_start:
                self._taken = self._checkpoint()
            elif step == 0 or is_due(self._settings, self._now.step_before(), self._now):
                self._take(last=False)

    def after_step(self, step: int, tokens: int | None, *, last: bool = False) -> None:
        if step == self._now.step:
            return
        with self._timed():
            before, self._now = self._now, self._position(step, tokens)
            if last or is_due(self._settings, before, self._now):
                self._take(last=last)
            if self._lead:
                self._lead.collector.step = step
                self._batches.after_step()
            self._publish()
            if not last:
                self._poll_stop_rule()

    def note(self, loss: Any, learning_rate: Any) -> None:
        """For the report, and for the futility rule. Needed on rank 0 only."""
        if self._lead:
            step, tokens = self._now.step, self._now.tokens
            with suppress(ValueError):  # another callback may have made the entries into anything
                row = LogRow(step=step, tokens=tokens, loss=loss, learning_rate=learning_rate)
                self._lead.collector.log_rows.append(row)

    def take_last(self) -> None:
        """For a run that stops before the step that it announced as its last."""
        if not (self._taken and self._taken.step == self._now.step):
            with self._timed():
                self._take(last=True)

    def finish(self) -> None:
        """Waits, on all ranks and for a limited time, for what is still being written or scored."""
        limit = self._settings.sidecar.final_wait_s
        with self._timed():
            self._wait(lambda: self._exporter.busy, self._settings.sidecar.timeout_s)
            self._wait(self._is_scoring, limit)
            if lead := self._lead:
                lead.collector.ended = True
                self.close(
                    f"No result came within {limit:g} s of the last step (sidecar.final_wait_s). "
                    f"`aptbench watch {lead.run.path}` scores what is left."
                )
            self.close()

    def close(self, why_unscored: str | None = None) -> None:
        """Makes no collective, so it is safe after an exception on one rank."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._exporter.close(_WRITER_WAIT_AT_EXIT_S)
        if self._lead:
            self._batches.conclude()
            self._lead.collector.close(why_unscored)
            self._publish()
            self._lead.publisher.flush()

    def _take(self, *, last: bool) -> None:
        sidecar, lead, checkpoint = self._settings.sidecar, self._lead, self._checkpoint()
        paused_at = time.monotonic()
        if last or self._settings.blocks:
            self._wait(lambda: self._exporter.busy, sidecar.timeout_s)
        refusal = lead.refusal(checkpoint, last=last) if lead else None
        busy, refused = self._agree(self._exporter.busy, refusal is not None)
        self._taken = checkpoint
        if busy or refused:
            reason = "The previous snapshot was still being written."
            if lead:
                lead.collector.record(
                    refusal or Evaluation.of(checkpoint, status="skipped", reason=reason)
                )
            return
        if sidecar.share and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        self._exported = checkpoint
        if lead:
            lead.collector.expect(checkpoint)
        self._exporter.export(Snapshot.of(self._opening.spool, checkpoint), checkpoint, paused_at)
        if self._settings.blocks:
            self._wait(self._is_scoring, limit_s=float("inf"))  # the supervisor ends a hang

    def _poll_stop_rule(self) -> None:
        rule, step = self._settings.early_stop, self._now.step
        if not rule.rule or rule.warn_only or self.should_stop:
            return
        just_scored = self._taken is not None and self._taken.step == step
        if just_scored or self._polled_at is None or step - self._polled_at >= _STEPS_BETWEEN_POLLS:
            self._polled_at = step
            reason = self._lead.publisher.stop_reason if self._lead else None
            self.should_stop = bool(self._agree(reason is not None)[0])
            if reason:
                logger.warning(f"Training stops at step {step}. {reason}")

    def _is_scoring(self) -> bool:
        return self._lead is not None and self._lead.collector.busy

    def _wait(self, waiting: Callable[[], bool], limit_s: float) -> None:
        deadline = time.monotonic() + limit_s
        wait_while(lambda: self._agree(waiting() and time.monotonic() < deadline)[0])

    def _agree(self, *flags: int) -> list[int]:
        """One all-reduce. It also tells rank 0 of an export that failed and could leave no word."""
        failure = self._exporter.take_failure()
        *agreed, failed = self._ranks.all_reduce_max(*flags, failure is not None)
        if failed:
            reason = next(filter(None, self._ranks.all_gather_json(failure)))
            if self._lead:
                self._lead.collector.record(
                    Evaluation.of(self._exported, status="failed", reason=reason)
                )
        return agreed

    def _publish(self) -> None:
        if not self._lead:
            return
        results = self._lead.collector.results
        while not results.empty():
            evaluation, now = results.get(), time.monotonic()
            spent = self._spent + (now - self._entered if self._entered else 0)
            lag = self._now.step - evaluation.step
            self._lead.publisher.add(
                evaluation, {"lag_steps": lag, "time_share": spent / (now - self._started)}
            )
        self._lead.publisher.advance(self._now.step)

    def _position(self, step: int, tokens: int | None) -> Position:
        per_step = self._settings.tokens_per_step
        if tokens is None and self._settings.every_tokens and not per_step:
            raise UsageError(
                "every_tokens needs the token total at every step, or tokens_per_step."
            )
        if tokens is None and per_step:
            tokens = step * per_step
        return Position(int(step), None if tokens is None else int(tokens))

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            step=self._now.step, attempt=self._opening.attempt, tokens=self._now.tokens
        )

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._entered = entered = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - entered
            self._entered = None
