import inspect
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from transformers import ProcessorMixin, TrainerCallback

from aptbench_callback.records.config import Config, load_settings
from aptbench_callback.training.session import Session, start_session


class APTBenchCallback(TrainerCallback):
    """Scores APTBench beside a `Trainer` run, and logs the curves beside loss.

    `config` is a preset's name, a YAML path or a mapping, and `overrides` are single settings.
    The tokenizer is the Trainer's `processing_class` unless one is given.
    """

    def __init__(self, config: Config = None, *, tokenizer: Any = None, **overrides: Any) -> None:
        self._settings = load_settings(config, overrides)
        self._tokenizer = tokenizer
        self._session: Session | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:  # Trainer has started over, as it does when it searches for a batch size
            self._session.close()
            self._session = None
        output_dir = self._settings.output_dir or str(Path(args.output_dir, "aptbench").absolute())
        tokenizer = kwargs.get("processing_class") if self._tokenizer is None else self._tokenizer
        self._session = start_session(
            replace(self._settings, output_dir=output_dir),
            kwargs["model"],
            tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer,
            state.global_step,
            _tokens(args, state),
            trainer_logs_to_wandb="wandb" in (args.report_to or []),
            uses_all_gpus=args.n_gpu > 1,
            is_training=_while_in_train(),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:
            last = state.global_step >= state.max_steps
            self._session.after_step(state.global_step, _tokens(args, state), last=last)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._take_if_stopping(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self._take_if_stopping(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session, self._session = self._session, None
        if session and _may_be_preempted(args, state):
            session.close()  # no waiting in a grace period: the resumed job scores what is left
        elif session:
            # Once the best model is reloaded, the weights are no longer those of the last step.
            if not (args.load_best_model_at_end and state.best_model_checkpoint):
                session.take_last()
            session.finish()

    def _take_if_stopping(self, args: Any, state: Any, control: Any) -> None:
        if self._session and control.should_training_stop and not _may_be_preempted(args, state):
            self._session.take_last()


def _may_be_preempted(args: Any, state: Any) -> bool:
    """Trainer's just-in-time checkpoint ends training as any other early stop does."""
    return getattr(args, "enable_jit_checkpoint", False) and state.global_step < state.max_steps


def _tokens(args: Any, state: Any) -> int | None:
    counted = args.include_num_input_tokens_seen not in (False, "no")
    return state.num_input_tokens_seen if counted else None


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
