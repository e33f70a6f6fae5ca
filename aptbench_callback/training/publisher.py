"""Hands results to the training log and to W&B, on rank 0's training thread."""

import math
import re
import sys
import time
from collections.abc import Callable

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.records.results import Evaluation
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.sinks.ledger import Ledgers
from aptbench_callback.sinks.text import log_line
from aptbench_callback.sinks.wandb import WandbSink

_RETRY_WANDB_AFTER_S = 60
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # steps, ranks and paths vary within one cause


class Publisher:
    """It reads the run folder when it is made, and never waits on a file after that."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._ledgers = run, Ledgers(run)
        self._results = [(evaluation, evaluation.health) for evaluation in run.evaluations()]
        self._sink: WandbSink | None = None
        self._given = 0  # results that the sink has been given
        self._retry_at = 0.0
        self.trainer_logs_to_wandb = False

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        health = evaluation.health | health
        self._results.append((evaluation, health))
        line = log_line(evaluation, health)
        cause = f"{self._run.path} {_PARTICULARS.sub('', evaluation.reason or '')}"
        if evaluation.status == "ok" or not warn_once(f"{line} Training goes on.", cause):
            logger.info(line)

    def advance(self, step: int) -> None:
        # Trainer passes no `step=`, and callbacks beside it pass Trainer's step if any.
        free_below = step if self.trainer_logs_to_wandb else 0
        if time.monotonic() >= self._retry_at:
            self._with_wandb(lambda sink: sink.advance(free_below))

    def flush(self) -> None:
        self._with_wandb(lambda sink: sink.flush(math.inf if self.trainer_logs_to_wandb else 0))

    def _with_wandb(self, action: Callable[[WandbSink], None]) -> None:
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # never imported for the user
        if wandb_run is None:
            return
        try:
            if self._sink is None or self._sink.wandb_run is not wandb_run:
                if wandb_run.disabled:
                    return
                self._sink, self._given = WandbSink(wandb_run, self._ledgers), 0
            for evaluation, health in self._results[self._given :]:
                self._sink.add(evaluation, health)
            self._given = len(self._results)
            action(self._sink)
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_WANDB_AFTER_S
            warn_once(
                f"Logging to W&B failed, and training goes on: {describe(error)}. Afterwards, "
                f"`aptbench sync {self._run.path}` publishes whatever is still missing.",
                cause=f"{self._run.path} wandb",
            )
