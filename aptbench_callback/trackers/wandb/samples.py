"""A W&B table of sample items, with the newest checkpoint's answers."""

from concurrent.futures import Future, wait
from typing import Any

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.store.questions import read_questions, shortened
from aptbench_callback.store.results import Evaluation
from aptbench_callback.store.run_folder import RunFolder
from aptbench_callback.trackers.samples import bits_per_byte, correct, sample

NAME = "aptbench_samples/answers"
_ROWS, _CELL_CHARACTERS = 34, 2000
_COLUMNS = ["step", "task", "row", "question", "gold", "output", "correct", "bits_per_byte"]


class SampleTable:
    """It goes in the summary, where it takes no row of the history and replaces the one before."""

    def __init__(self, wandb_run: Any, run: RunFolder, suffix: str) -> None:
        self._wandb_run, self._run, self._name = wandb_run, run, NAME + suffix
        self._waiting: Evaluation | None = None
        self._sending: Future[None] | None = None

    def offer(self, evaluation: Evaluation) -> None:
        if evaluation.status == "ok":
            self._waiting = evaluation

    def advance(self) -> None:
        if self._waiting and (self._sending is None or self._sending.done()):
            evaluation, self._waiting = self._waiting, None
            self._sending = in_background(lambda: self._send(evaluation))  # it touches files

    def flush(self, timeout_s: float) -> None:
        for _ in range(2):  # the one being sent, and the one that waits
            self.advance()
            wait([self._sending] if self._sending else [], timeout_s)

    def _send(self, evaluation: Evaluation) -> None:
        import wandb

        try:
            questions = read_questions(self._run, evaluation)
            rows = [
                [
                    *(evaluation.step, record.task, record.row, questions.of(record)),
                    *(
                        shortened(text or "", _CELL_CHARACTERS)
                        for text in (record.gold, record.output)
                    ),
                    *(correct(record), bits_per_byte(record)),
                ]
                for record in sample(self._run.items(evaluation), _ROWS)
            ]
            self._wandb_run.summary[self._name] = wandb.Table(_COLUMNS, rows)
        except Exception as error:
            message = f"W&B did not take the table of sample items: {describe(error)}"
            warn_once(message, cause=f"{self._run.path} samples")
