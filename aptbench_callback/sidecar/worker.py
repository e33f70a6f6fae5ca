"""The sidecar process: prepares the items, then scores each snapshot that it is told to."""

import json
import logging
import sys
import time
import traceback
from collections.abc import Callable
from typing import TextIO

import torch
from transformers.utils.logging import disable_progress_bar

from aptbench_callback.base.errors import BackendError, EvaluationError, UsageError, describe
from aptbench_callback.base.log import logger
from aptbench_callback.config.settings import OFFICIAL_ITEMS
from aptbench_callback.evaluation.evaluator import Evaluator
from aptbench_callback.evaluation.leaks import LeakMarker
from aptbench_callback.evaluation.merging import MergeWindow, open_snapshot
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.sidecar.supervisor import Event, Job
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.store.spool import snapshots
from aptbench_callback.weights.model_weights import open_model


class Worker:
    def __init__(self, job: Job, events: TextIO) -> None:
        self._job, self._settings, self._events = job, job.settings, events
        self._run = RunFolder(job.run)
        self._last_event = 0.0

    def serve(self, commands: TextIO) -> None:
        try:
            evaluator = self._prepare()
        except UsageError as error:
            self._send(Event(kind="refused", message=str(error)))
            return
        if evaluator is None:
            return
        try:
            for line in commands:
                event = self._score(evaluator, line.strip())
                if self._settings.sidecar.share and event.kind != "broken":
                    event.asleep = evaluator.sleep()
                self._send(event)
        finally:
            evaluator.close()

    def _prepare(self) -> Evaluator | None:
        job, run, trusted = self._job, self._run, self._settings.trust_remote_code
        config, tokenizer, warnings = open_model(run.model_folder(job.attempt), trusted)
        evaluator = None
        if job.only_check:
            downloads = self._settings.items in OFFICIAL_ITEMS or self._settings.trajectories
            if job.writes_probes or not downloads:
                vocabulary = config.get_text_config().vocab_size
                plan = EvalPlan(self._settings, job.max_context, tokenizer, vocabulary)
                warnings += plan.warnings
            ready = Event(kind="ready", message=self._write_probes(lambda: LeakMarker(run, plan)))
        else:
            gpus = min(1, torch.cuda.device_count()) if job.devices is None else len(job.devices)
            evaluator = Evaluator(run, self._settings, job.max_context, tokenizer, config, gpus)
            summary = f"{evaluator.summary} {self._write_probes(evaluator.leak_marker)}".strip()
            ready = Event(kind="ready", message=summary, method=evaluator.method)
            warnings += evaluator.warnings
        for warning in warnings:
            logger.warning(warning)
        self._send(ready)
        return evaluator

    def _write_probes(self, marker: Callable[[], LeakMarker]) -> str:
        """Returns what to say of them."""
        try:
            if self._job.writes_probes:
                return marker().write_probes(self._job.attempt)
        except Exception as error:
            logger.warning(f"Leaks cannot be checked, and training goes on: {describe(error)}")
        return ""

    def _score(self, evaluator: Evaluator, name: str) -> Event:
        try:
            [snapshot] = [s for s in snapshots(self._run.spool) if s.path.name == name]
            manifest = snapshot.manifest()
            assert manifest is not None
            checkpoint, settings = manifest.checkpoint, self._settings
            weights = open_snapshot(self._run, snapshot, settings, self._progress)
            health = {} if checkpoint.source else {"pause_s": manifest.pause_s}
            window = MergeWindow(self._run, settings, snapshot) if settings.merge else None
            evaluator.evaluate(
                weights, checkpoint, self._progress, health, None, self._progress, window
            )
        except Exception as error:
            traceback.print_exc()
            # After any other error, such as one from CUDA, this process may be of no more use.
            harmless = isinstance(error, EvaluationError | UsageError | OSError)
            broken = isinstance(error, BackendError) or not harmless
            return Event(kind="broken" if broken else "failed", message=describe(error))
        return Event(kind="scored")

    def _progress(self, *_: int) -> None:
        if time.monotonic() - self._last_event > 0.5:
            self._send(Event(kind="progress"))

    def _send(self, event: Event) -> None:
        self._last_event = time.monotonic()
        _write(event, self._events)


class WarningRelay(logging.Handler):
    """Passes warnings to the supervisor, which logs them where the user looks."""

    def __init__(self, events: TextIO) -> None:
        super().__init__(logging.WARNING)
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        _write(Event(kind="warning", message=record.getMessage()), self._events)


def _write(event: Event, events: TextIO) -> None:
    events.write(f"{event.model_dump_json()}\n")  # in one call, since any thread may warn
    events.flush()


def main(events: TextIO) -> None:
    disable_progress_bar()
    logger.addHandler(WarningRelay(events))
    Worker(Job(**json.loads(sys.stdin.readline())), events).serve(sys.stdin)
