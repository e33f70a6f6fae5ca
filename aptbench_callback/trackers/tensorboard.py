"""The curves in TensorBoard, as a run of their own beside Trainer's."""

from collections.abc import Sequence
from concurrent.futures import wait
from pathlib import Path
from queue import SimpleQueue

from aptbench_callback.base.background import in_background
from aptbench_callback.base.errors import describe
from aptbench_callback.base.log import warn_once
from aptbench_callback.store.results import Evaluation
from aptbench_callback.trackers.metrics import deserves_a_chart, to_row

_Result = tuple[Evaluation, dict[str, float]]
_WAIT_AT_END_S = 10


class TensorBoardTracker:
    """Writes on a thread of its own, since the folder may be slow."""

    def __init__(self, folder: Path, earlier: Sequence[_Result]) -> None:
        self._queue: SimpleQueue[_Result | None] = SimpleQueue()
        for result in earlier:
            self._queue.put(result)
        self._writing = in_background(lambda: self._write(folder))

    def add(self, evaluation: Evaluation, health: dict[str, float]) -> None:
        self._queue.put((evaluation, health))

    def close(self) -> None:
        self._queue.put(None)
        wait([self._writing], _WAIT_AT_END_S)

    def _write(self, folder: Path) -> None:
        try:
            if (result := self._queue.get()) is None:  # so a refused launch purges nothing
                return
            from torch.utils.tensorboard import SummaryWriter

            # Each launch writes the whole run again, and so hides what was rolled back.
            with SummaryWriter(str(folder), purge_step=0) as writer:
                while result:
                    for name, value in to_row(*result).items():
                        if deserves_a_chart(name):
                            writer.add_scalar(name, value, result[0].step)
                    writer.flush()
                    result = self._queue.get()
        except Exception as error:
            warn_once(f"Writing to TensorBoard failed, and training goes on: {describe(error)}")
