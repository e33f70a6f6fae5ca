import inspect
import json
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin, TrainerCallback

from aptbench_callback.config.loading import Config, load_settings
from aptbench_callback.store.lineage import Origin, Schedule
from aptbench_callback.training.learning_rates import planned_rates
from aptbench_callback.training.session import Session
from aptbench_callback.training.startup import TrainerInfo

# Under this name, Trainer's saved state says which launch wrote the checkpoint. It is no callback
# class's name, so Trainer never builds a callback from it.
_STATE_KEY = "aptbench"


class APTBenchCallback(TrainerCallback):
    """Scores APTBench beside a `Trainer` run, and logs the curves beside loss.

    `config` is a preset's name, a YAML path or a mapping, and `overrides` are single settings.
    The tokenizer is the Trainer's `processing_class` unless one is given.
    """

    def __init__(self, config: Config = None, *, tokenizer: Any = None, **overrides: Any) -> None:
        self._settings = load_settings(config, overrides)
        self._tokenizer = tokenizer
        self._session: Session | None = None
        self._saved_step: int | None = None
        self._origin_key = ""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:  # Trainer has started over, as it does when it searches for a batch size
            self._session.close()
            self._session = None
        output_dir = self._settings.output_dir or str(Path(args.output_dir, "aptbench").absolute())
        tokenizer = kwargs.get("processing_class") if self._tokenizer is None else self._tokenizer
        # Trainer makes a new state each time it starts, and saves only the state's fields.
        position = vars(state).get("_aptbench_callbacks", 0)
        state._aptbench_callbacks = position + 1
        self._origin_key = str(position)
        saved = state.stateful_callbacks.get(_STATE_KEY, {}).get(self._origin_key)
        forecasts = self._settings.forecast or self._settings.early_stop.rule == "forecast"
        scheduler = kwargs.get("lr_scheduler")
        rates, why_unread = planned_rates(scheduler, state.max_steps, wanted=forecasts)
        reports_to = args.report_to or []
        boards = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
        boards = Path(boards or Path(args.output_dir, "runs")).expanduser().absolute()
        trainer = TrainerInfo(
            model=kwargs["model"],
            tokenizer=tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer,
            optimizer=kwargs.get("optimizer"),
            origin=Origin(*saved) if saved and state.global_step else None,
            stamps=True,
            planned_rates=rates,
            why_no_rates=why_unread,
            position=position,
            reports_to=reports_to,
            tensorboard=boards if "tensorboard" in reports_to else None,
            uses_all_gpus=args.n_gpu > 1,
            is_trial=state.is_hyper_param_search,
            schedule=_schedule(args, state.max_steps),
            is_training=_while_in_train(),
        )
        settings = self._settings.model_copy(update={"output_dir": output_dir})
        self._session = Session.start(settings, trainer, state.global_step, _tokens(args, state))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session:
            self._session = self._session.continued_at(state.global_step, _tokens(args, state))
        if self._session:
            origin = [self._session.context.launch_id, state.global_step]
            state.stateful_callbacks.setdefault(_STATE_KEY, {})[self._origin_key] = origin
            last = state.global_step >= state.max_steps
            self._session.after_step(state.global_step, _tokens(args, state), last=last)
            self._stop_if_told(state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session and "loss" in (logs := kwargs.get("logs") or {}):
            self._session.note(logs["loss"], logs.get("learning_rate"))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_told(state, control)  # again: save_strategy="best" may have dropped the save
        self._take_if_stopping(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved_step = state.global_step
        if self._session:
            self._session.store_findings()
        if args.load_best_model_at_end:
            self._take_if_stopping(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session, self._session = self._session, None
        if session and _may_be_preempted(session, args, state):
            session.close()  # no waiting in a grace period: the resumed job scores what is left
        elif session:
            # Once the best model is reloaded, the weights are no longer those of the last step.
            if not (args.load_best_model_at_end and state.best_model_checkpoint):
                session.take_last()
            session.finish()

    def _stop_if_told(self, state: Any, control: Any) -> None:
        if self._session and self._session.should_stop:
            control.should_training_stop = True
            control.should_save |= self._saved_step != state.global_step

    def _take_if_stopping(self, args: Any, state: Any, control: Any) -> None:
        session = self._session
        if session and control.should_training_stop and not _may_be_preempted(session, args, state):
            session.take_last()


def _may_be_preempted(session: Session, args: Any, state: Any) -> bool:
    """Trainer's just-in-time checkpoint ends training as another callback's early stop does."""
    unexplained = state.global_step < state.max_steps and not session.should_stop
    return getattr(args, "enable_jit_checkpoint", False) and unexplained


def _tokens(args: Any, state: Any) -> int | None:
    counted = args.include_num_input_tokens_seen not in (False, "no")
    return state.num_input_tokens_seen if counted else None


def _schedule(args: Any, steps: int) -> Schedule:
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    endless = kind in ("constant", "constant_with_warmup", "inverse_sqrt")
    options = json.dumps(args.lr_scheduler_kwargs or {}, sort_keys=True, default=str)
    return {
        "lr_scheduler_type": kind,
        "learning_rate": f"{args.learning_rate:g}",
        "warmup_steps": str(args.get_warmup_steps(steps)),
        "max_steps": "any" if endless else str(steps),
        "lr_scheduler_kwargs": options,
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
