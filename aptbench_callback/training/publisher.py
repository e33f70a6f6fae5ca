"""Hands results to the training log and to W&B, on rank 0's training thread."""

import re
import sys
from collections.abc import Callable

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import logger, warn_once
from aptbench_callback.records.results import Evaluation
from aptbench_callback.records.run_folder import RunFolder
from aptbench_callback.sinks.text import log_line
from aptbench_callback.sinks.wandb import WandbSink

_MOST_WANDB_ERRORS = 3
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # steps, ranks and paths vary within one cause


class Publisher:
    def __init__(self, run: RunFolder, *, trainer_logs_to_wandb: bool) -> None:
        self._run, self._trainer_logs_to_wandb = run, trainer_logs_to_wandb
        self._results = [(evaluation, evaluation.health) for evaluation in run.evaluations()]
        self._sink: WandbSink | None = None
        self._given = 0  # results that the sink has been given
        self._errors = 0

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        health = evaluation.health | health
        self._results.append((evaluation, health))
        line = log_line(evaluation, health)
        cause = f"{self._run.path} {_PARTICULARS.sub('', evaluation.reason or '')}"
        if evaluation.status == "ok" or not warn_once(f"{line} Training goes on.", cause):
            logger.info(line)

    def advance(self, step: int) -> None:
        # Trainer passes no `step=`, and callbacks beside it pass Trainer's step if any.
        free_below = step if self._trainer_logs_to_wandb else 0
        self._with_wandb(lambda sink: sink.advance(free_below))

    def flush(self) -> None:
        self._with_wandb(WandbSink.flush)

    def _with_wandb(self, action: Callable[[WandbSink], None]) -> None:
        wandb_run = getattr(sys.modules.get("wandb"), "run", None)  # never imported for the user
        if wandb_run is None or self._errors >= _MOST_WANDB_ERRORS:
            return
        try:
            if self._sink is None or self._sink.wandb_run is not wandb_run:
                if wandb_run.disabled:
                    return
                self._sink, self._given = WandbSink(wandb_run, self._run), 0
            for evaluation, health in self._results[self._given :]:
                self._sink.add(evaluation, health)
            self._given = len(self._results)
            action(self._sink)
        except Exception as error:
            self._errors += 1
            warn_once(
                f"Logging to W&B failed, and training goes on: {describe(error)}. "
                f"`aptbench sync {self._run.path}` publishes what is missing.",
                cause=f"{self._run.path} wandb",
            )
