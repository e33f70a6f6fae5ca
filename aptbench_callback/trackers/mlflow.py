"""The curves in the MLflow run that Trainer, or the script, has open."""

import math
import os
import re
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from typing import Any

from aptbench_callback.base.errors import UsageError, describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.base import (
    TOKENS,
    Tracker,
    TrackerContext,
    deserves_a_chart,
    own_run_id,
    own_run_name,
    to_row,
)

_BATCH = 1000  # the most metrics that MLflow takes in one request
_POLL_S, _RETRY_AFTER_S, _WAIT_AT_END_S = 1, 60, 20


class MlflowTracker(Tracker):
    """Sends on a thread of its own, since the server may be slow or down."""

    name = "MLflow"

    def __init__(self, context: TrackerContext) -> None:
        self._context = context
        self._unsent: deque[tuple[Evaluation, dict[str, float], bool]] = deque()
        self._closing = threading.Event()
        self._sending: Future[None] | None = None
        self._history: dict[str, set[tuple[int, float]]] = {}  # by key: what MLflow already has

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        if "mlflow" in sys.modules:  # never imported here, which would take seconds
            self._unsent.append((evaluation, health, earlier))

    def advance(self, step: int) -> None:
        # MLflow keeps the open run by thread, and Trainer closes it before our last results come.
        mlflow = sys.modules.get("mlflow")
        if self._sending is None and mlflow and (run := mlflow.active_run()):
            uri = mlflow.get_tracking_uri()
            self._sending = in_background(lambda: self._send_all(mlflow, uri, run.info.run_id))

    def close(self) -> None:
        if self._sending:
            self._closing.set()
            wait([self._sending], self._context.wait_at_end_s or _WAIT_AT_END_S)
            if self._unsent:
                warn_once(
                    f"MLflow lacks the results from step {self._unsent[0][0].step} on. They are "
                    f"in {self._context.run.path}, and a resumed job sends them."
                )

    def _send_all(self, mlflow: Any, uri: str, run_id: str) -> None:
        while True:
            is_last, pause_s = self._closing.is_set(), _POLL_S
            try:
                while self._unsent:
                    self._send_first(mlflow, mlflow.MlflowClient(uri), run_id)
                    self._unsent.popleft()
            except Exception as error:
                warn_once(
                    f"Logging to MLflow failed, and training goes on: {describe(error)}",
                    cause=f"MLflow {run_id}",
                )
                self._history.clear()  # a request that timed out may have arrived
                self._unsent[0], pause_s = (*self._unsent[0][:2], True), _RETRY_AFTER_S
            if is_last:
                return
            self._closing.wait(pause_s)

    def _send_first(self, mlflow: Any, client: Any, run_id: str) -> None:
        evaluation, health, may_be_there = self._unsent[0]
        row = {
            _key(name + self._context.suffix): value
            for name, value in to_row(evaluation, health).items()
            if (deserves_a_chart(name) or name == TOKENS) and math.isfinite(value)
        }
        # One point stands for the result, and goes last. If the run has it, it has them all.
        # Bits are preferred: a result that was rolled back may well have had the same accuracy.
        scores = [key for key in row if not key.startswith((TOKENS, "aptbench_health/"))]
        scores.sort(key=lambda key: "bpb" not in key)
        status = "skipped" if evaluation.status == "skipped" else "failed"
        marker = next(iter(scores), _key(f"aptbench_health/{status}{self._context.suffix}"))
        if may_be_there:
            if marker not in self._history:
                history = client.get_metric_history(run_id, marker)
                self._history[marker] = {(point.step, point.value) for point in history}
            if (evaluation.step, row[marker]) in self._history[marker]:
                return
        row[marker], now = row.pop(marker), int(1000 * time.time())
        points = [
            mlflow.entities.Metric(k, value, now, evaluation.step) for k, value in row.items()
        ]
        for start in range(0, len(points), _BATCH):
            client.log_batch(run_id, metrics=points[start : start + _BATCH], synchronous=True)


def open_own_run(run: RunFolder, experiment: str) -> Any:
    """For `watch`: one MLflow run for each run folder, as a context manager."""
    try:
        import mlflow
    except ImportError as error:
        raise UsageError("--mlflow-experiment needs MLflow: pip install mlflow.") from error
    os.environ.pop("MLFLOW_RUN_ID", None)  # the trainer's, which we must not end
    own_id = own_run_id(run)
    try:
        within = mlflow.set_experiment(experiment).experiment_id
        found = mlflow.MlflowClient().search_runs([within], f"tags.aptbench_watch = '{own_id}'")
        if found:
            return mlflow.start_run(found[0].info.run_id)
        return mlflow.start_run(run_name=own_run_name(run), tags={"aptbench_watch": own_id})
    except mlflow.MlflowException as error:
        raise UsageError(f"Cannot open the MLflow run: {error}") from error


def _key(name: str) -> str:
    """MLflow refuses most signs, and its file store cannot hold both `a/b` and `a/b/c`."""
    section, _, key = name.partition("/")
    key = re.sub(r"[/:]", ".", key).replace("@", "_at_")
    return f"{section}/{re.sub(r'[^A-Za-z0-9_.-]', '_', key)}"[:250]
