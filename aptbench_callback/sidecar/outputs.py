"""What `watch` does with a result: it prints it, logs it to W&B, and keeps the STOP file true."""

import sys
from collections.abc import Callable
from typing import Any

from aptbench_callback.base.files import write_atomically
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.evaluation.annotate import standing_stop
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.base import TrackerContext
from aptbench_callback.trackers.registry import Trackers
from aptbench_callback.trackers.wandb.sync import open_own_run


class Outputs:
    def __init__(
        self, run: RunFolder, show: Callable[[RunFolder, Evaluation], None], project: str | None
    ) -> None:
        self._run, self._show = run, show
        self._settings: Settings | None = None
        self._stop_reason: str | None = None
        self._wandb_run: Any = open_own_run(run, project) if project else None
        self._trackers = Trackers(TrackerContext(run, {"wandb"})) if project else None

    def begin(self, settings: Settings) -> None:
        """Once this job holds the scoring lock. `settings` has the stop rule."""
        self._settings = settings
        for evaluation in self._run.evaluations():
            self._track(evaluation)
        self._update_stop_file()
        self.advance()

    def add(self, evaluation: Evaluation) -> None:
        self._track(evaluation)
        self._update_stop_file()
        self._show(self._run, evaluation)
        for remark in evaluation.remarks:
            warn_once(remark)
        self.advance()

    def advance(self) -> None:
        if self._trackers:
            self._trackers.advance(sys.maxsize)  # nothing else logs to this run

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
            self._wandb_run.finish()

    def _track(self, evaluation: Evaluation) -> None:
        if self._trackers:  # the training log's tracker keeps quiet about earlier results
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
