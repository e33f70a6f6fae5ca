"""The curves in TensorBoard, as a run of their own beside Trainer's."""

from concurrent.futures import Future, wait
from pathlib import Path
from queue import SimpleQueue

from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.base.processes import in_background
from aptbench_callback.store.results import Evaluation
from aptbench_callback.trackers.base import Tracker, TrackerContext
from aptbench_callback.trackers.metrics import deserves_a_chart, to_row

_Result = tuple[Evaluation, dict[str, float]]
_WAIT_AT_END_S = 10


class TensorBoardTracker(Tracker):
    """Writes on a thread of its own, since the folder may be slow."""

    name = "TensorBoard"

    def __init__(self, context: TrackerContext) -> None:
        self._folder = context.tensorboard and context.tensorboard / f"aptbench{context.suffix}"
        self._wait_at_end_s = context.wait_at_end_s or _WAIT_AT_END_S
        self._queue: SimpleQueue[_Result | None] = SimpleQueue()
        self._writing: Future[None] | None = None

    def add(self, evaluation: Evaluation, health: dict[str, float], *, earlier: bool) -> None:
        if folder := self._folder:
            self._queue.put((evaluation, health))
            self._writing = self._writing or in_background(lambda: self._write(folder))

    def close(self) -> None:
        if self._writing:
            self._queue.put(None)
            wait([self._writing], self._wait_at_end_s)

    def _write(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter

            # Each launch writes the whole run again, and so hides what was rolled back.
            with SummaryWriter(str(folder), purge_step=0) as writer:
                while result := self._queue.get():
                    for name, value in to_row(*result).items():
                        if deserves_a_chart(name):
                            writer.add_scalar(name, value, result[0].step)
                    writer.flush()
        except Exception as error:
            warn_once(f"Writing to TensorBoard failed, and training goes on: {describe(error)}")
