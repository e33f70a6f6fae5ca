"""What `watch` does with a result: it prints it, logs it, and keeps the STOP file true."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.annotate import standing_stop
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers import mlflow
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.trackers.registry import Trackers
from aptbench_callback.trackers.wandb import sync

_WAIT_AT_END_S = 600  # no training waits for `watch`


class LogTo(NamedTuple):
    wandb_project: str | None = None
    tensorboard: Path | None = None
    mlflow_experiment: str | None = None


class Outputs:
    def __init__(
        self,
        run: RunFolder,
        show: Callable[[RunFolder, Evaluation], None],
        log_to: LogTo | str | None,
    ) -> None:
        log_to = log_to if isinstance(log_to, LogTo) else LogTo(log_to)
        if log_to.tensorboard and not find_spec("tensorboard"):
            raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard.")
        self._run, self._show = run, show
        self._settings: Settings | None = None
        self._stop_reason: str | None = None
        self._tracked: set[tuple[str, str]] = set()
        context = TrackerContext(run, {"wandb"}, log_to.tensorboard, _WAIT_AT_END_S)
        with ExitStack() as stack:
            if log_to.wandb_project:
                stack.callback(sync.open_own_run(run, log_to.wandb_project).finish)
            if log_to.mlflow_experiment:
                stack.enter_context(mlflow.open_own_run(run, log_to.mlflow_experiment))
            self._trackers = Trackers(context) if any(log_to) else None
            self._own_runs = stack.pop_all()

    def begin(self, settings: Settings) -> None:
        """Once this job holds the scoring lock. `settings` has the stop rule."""
        self._settings = settings
        for evaluation in self._run.evaluations():
            self._track(evaluation)
        self._update_stop_file()
        self.advance()

    def add(self, evaluation: Evaluation) -> None:
        self._track(evaluation)
        if evaluation.status != "skipped":  # which replaces nothing, and may come in thousands
            self._update_stop_file()
        self._show(self._run, evaluation)
        for remark in evaluation.remarks:
            warn_once(remark)
        self.advance()

    def advance(self) -> None:
        if self._trackers:
            self._trackers.advance(sys.maxsize)  # nothing else logs to this run

    def close(self) -> None:
        with self._own_runs:
            if self._trackers:
                self._trackers.close()

    def _track(self, evaluation: Evaluation) -> None:
        if self._trackers and (entry := (evaluation.name, evaluation.status)) not in self._tracked:
            self._tracked.add(entry)
            # The training log's tracker keeps quiet about earlier results.
            self._trackers.add(evaluation, evaluation.health, earlier=True)

    def _update_stop_file(self) -> None:
        """It goes again if the rule has changed, or its checkpoint has been written anew."""
        assert self._settings is not None
        stop, path = standing_stop(self._settings, self._run), self._run.path / "STOP"
        reason, warn_only = stop.reason if stop else None, self._settings.early_stop.warn_only
        if reason is None or warn_only:
            path.unlink(missing_ok=True)
        elif reason != self._stop_reason:
            write_atomically(path, f"{reason}\n")
        if reason and not self._stop_reason:
            logger.warning(reason if warn_only else f"{reason} That is now in {path}.")
            if self._trackers:
                self._trackers.alert(reason)
        self._stop_reason = reason
