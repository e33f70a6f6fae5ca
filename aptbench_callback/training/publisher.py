"""Hands results to the training log, W&B and TensorBoard, on rank 0's training thread."""

import math
import re
import sys
import time
from collections.abc import Callable, Sequence

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.config.settings import Settings
from aptbench_callback.stats.stopping import rule_of
from aptbench_callback.store.results import Evaluation, StopDecision
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.console import log_line
from aptbench_callback.trackers.tensorboard import TensorBoardTracker
from aptbench_callback.trackers.wandb.published import Ledgers
from aptbench_callback.trackers.wandb.tracker import WandbTracker
from aptbench_callback.training.trainer_info import TrainerInfo

_RETRY_WANDB_AFTER_S = 60
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # steps, ranks and paths vary within one cause


class Publisher:
    """It reads the run folder when it is made, and never waits on a file after that."""

    def __init__(
        self, run: RunFolder, earlier: Sequence[Evaluation], settings: Settings, host: TrainerInfo
    ) -> None:
        self._run, self._ledgers, self._host = run, Ledgers(run), host
        self._rule = rule_of(settings)
        self._results = [(evaluation, evaluation.health) for evaluation in earlier]
        self._board = (
            TensorBoardTracker(host.tensorboard, self._results) if host.tensorboard else None
        )
        self._sink: WandbTracker | None = None
        self._given = 0  # results that the sink has been given
        self._retry_at = 0.0
        self._alert: str | None = None  # that W&B has yet to be given
        self.stop_reason: str | None = None

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        health = evaluation.health | health
        self._results.append((evaluation, health))
        line = log_line(evaluation, health)
        if evaluation.status == "ok" or not self._warn_once(line, evaluation.reason or ""):
            logger.info(line)
        for remark in evaluation.remarks:
            self._warn_once(remark, remark)
        self.note_stop(evaluation.stop)
        if self._board:
            self._board.add(evaluation, health)

    def note_stop(self, stop: StopDecision | None) -> None:
        # A snapshot left by an earlier launch is judged by that launch's rule, which may be gone.
        if stop and stop.settings == self._rule and not self.stop_reason:
            self.stop_reason = self._alert = stop.reason
            if self._rule["warn_only"]:
                logger.warning(f"{stop.reason} Training goes on (early_stop.warn_only).")

    def advance(self, step: int) -> None:
        # Trainer passes no `step=`, and callbacks beside it pass Trainer's step if any.
        free_below = step if self._host.logs_to_wandb else 0
        if time.monotonic() >= self._retry_at:
            self._with_wandb(lambda sink: sink.advance(free_below))

    def flush(self) -> None:
        self._with_wandb(lambda sink: sink.flush(math.inf if self._host.logs_to_wandb else 0))
        if self._board:
            self._board.close()

    def _warn_once(self, message: str, cause: str) -> bool:
        cause = f"{self._run.path} {_PARTICULARS.sub('', cause)}"
        return warn_once(f"{message} Training goes on.", cause)

    def _with_wandb(self, action: Callable[[WandbTracker], None]) -> None:
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # never imported for the user
        if wandb_run is None:
            return
        try:
            if self._sink is None or self._sink.wandb_run is not wandb_run:
                if wandb_run.disabled:
                    return
                self._sink, self._given = WandbTracker(wandb_run, self._run, self._ledgers), 0
            for evaluation, health in self._results[self._given :]:
                self._sink.add(evaluation, health)
            self._given = len(self._results)
            if self._alert:
                self._sink.alert(self._alert)
                self._alert = None
            action(self._sink)
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_WANDB_AFTER_S
            warn_once(
                f"Logging to W&B failed, and training goes on: {describe(error)}. Afterwards, "
                f"`aptbench sync {self._run.path}` publishes whatever is still missing.",
                cause=f"{self._run.path} wandb",
            )
