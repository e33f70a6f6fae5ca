"""What a session needs to know of the loop that drives it."""

import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from aptbench_callback.store.lineage import Origin, Schedule


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    """The defaults are those of a hand-written loop."""

    optimizer: Any = None
    origin: Origin | None = None  # of the checkpoint that it resumes
    stamps: bool = False  # whether it saves an origin in each checkpoint
    planned_rates: Sequence[tuple[int, float]] = ()
    position: int = 0  # among the callbacks of one Trainer, or the monitors of one loop
    reports_to: Sequence[str] = ()
    tensorboard: Path | None = None
    uses_all_gpus: bool = False
    is_trial: bool = False  # of a hyperparameter search
    schedule: Schedule | None = None
    is_training: Callable[[], bool] = lambda: True

    @property
    def suffix(self) -> str:
        return f"#{self.position + 1}" if self.position else ""


def trainer_info(args: Any, state: Any, **more: Any) -> TrainerInfo:
    reports_to = args.report_to or []
    boards = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    boards = Path(boards or Path(args.output_dir, "runs")).expanduser().absolute()
    return TrainerInfo(
        stamps=True,
        reports_to=reports_to,
        tensorboard=boards if "tensorboard" in reports_to else None,
        uses_all_gpus=args.n_gpu > 1,
        is_trial=state.is_hyper_param_search,
        schedule=_schedule(args, state.max_steps),
        is_training=_while_in_train(),
        **more,
    )


def _schedule(args: Any, steps: int) -> Schedule:
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    endless = kind in ("constant", "constant_with_warmup", "inverse_sqrt")
    return {
        "lr_scheduler_type": kind,
        "learning_rate": f"{args.learning_rate:g}",
        "warmup_steps": str(args.get_warmup_steps(steps)),
        "max_steps": "any" if endless else str(steps),
        "lr_scheduler_kwargs": json.dumps(
            args.lr_scheduler_kwargs or {}, sort_keys=True, default=str
        ),
    }


def _while_in_train() -> Callable[[], bool]:
    """Tells another thread whether `Trainer.train` still runs on this one.

    After an exception, Trainer calls no callback, and a notebook's process lives on.
    """
    thread = threading.get_ident()

    def in_train(frame: FrameType | None) -> bool:
        while frame and frame.f_code.co_qualname != "Trainer.train":
            frame = frame.f_back
        return frame is not None

    def is_training() -> bool:
        for _ in range(10):  # a generator that yields in mid-walk cuts the stack short
            if in_train(sys._current_frames().get(thread)):
                return True
            time.sleep(0.02)
        return False

    return is_training if in_train(inspect.currentframe()) else lambda: True
