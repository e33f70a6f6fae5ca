"""What a session needs to know of the loop that drives it."""

import inspect
import json
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aptbench_callback.store.lineage import Origin, Schedule


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    """The defaults are those of a hand-written loop."""

    optimizer: Any = None
    origin: Origin | None = None  # of the checkpoint that it resumes
    stamps: bool = False  # whether it saves an origin in each checkpoint
    planned_rates: Sequence[tuple[int, float]] = ()
    why_no_rates: str | None = None  # if reading them might have changed training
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
    """Tells another thread whether the call of `Trainer.train` that led here is still under way.

    After an exception, Trainer calls no callback, and a notebook's process lives on.
    """
    callers = traceback.walk_stack(inspect.currentframe())
    calls = [f for f, _ in callers if f.f_code.co_qualname == "Trainer.train"]

    def is_training() -> bool:
        with suppress(RuntimeError):  # Python refuses to clear a call that has not ended
            calls[0].clear()
            return False
        return True

    return is_training if calls else lambda: True
