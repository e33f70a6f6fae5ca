from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.loading import Config, load_settings
from aptbench_callback.store.lineage import Origin
from aptbench_callback.training.learning_rates import listed_rates
from aptbench_callback.training.session import Session
from aptbench_callback.training.startup import TrainerInfo

_entered: list["APTBenchMonitor"] = []


class APTBenchMonitor:
    """Scores APTBench beside a hand-written training loop. Use it on every rank:

        with APTBenchMonitor(model=model, tokenizer=tokenizer, output_dir="run") as monitor:
            for step, batch in enumerate(loader, start=1):
                ...
                optimizer.step()
                monitor.step(step)

    `model` and `optimizer` are those that `accelerator.prepare` returned. The optimizer matters
    only if it averages weights, as a schedule-free one does.
    Save `monitor.launch_id` with each checkpoint. After a resume, give it as `resumed_launch`,
    with `start_step`. To count tokens yourself, give `start_tokens`, and the total over all
    ranks at each step. A forecast needs `learning_rates`: the rate at each step, from 0 to the
    last. The other arguments are those of `APTBenchCallback`.
    """

    def __init__(
        self,
        config: Config = None,
        *,
        model: Any,
        tokenizer: Any,
        start_step: int = 0,
        start_tokens: int | None = None,
        resumed_launch: str | None = None,
        optimizer: Any = None,
        learning_rates: Sequence[float] | None = None,
        **overrides: Any,
    ) -> None:
        self._settings = load_settings(config, overrides)
        if self._settings.output_dir is None:
            raise UsageError("output_dir: the monitor needs a run folder.")
        rates, why_unread = listed_rates(learning_rates)
        self._start = (start_step, start_tokens)
        self._trainer = TrainerInfo(
            model=model,
            tokenizer=tokenizer,
            optimizer=optimizer,
            origin=Origin(resumed_launch, start_step) if resumed_launch and start_step else None,
            planned_rates=rates,
            why_no_rates=why_unread,
        )
        self._session: Session | None = None
        self.launch_id: str | None = None

    def __enter__(self) -> Self:
        trainer = replace(self._trainer, position=len(_entered))
        self._session = Session.start(self._settings, trainer, *self._start)
        self.launch_id = self._session.context.launch_id if self._session else None
        _entered.append(self)
        return self

    def step(
        self,
        step: int,
        tokens: int | None = None,
        *,
        loss: float | None = None,
        learning_rate: float | None = None,
    ) -> bool:
        """Call after each optimizer step, with the number of such steps so far.

        Returns True, on all ranks at once, when `early_stop` says to save and stop.
        The report shows `loss`, and the futility rule needs `learning_rate`.
        """
        if self not in _entered:
            raise UsageError("Call step() inside `with APTBenchMonitor(...) as monitor:`.")
        self._session = self._session and self._session.continued_at(step, tokens)
        if self._session is None:
            return False
        self.launch_id = self._session.context.launch_id
        self._session.after_step(step, tokens)
        if loss is not None or learning_rate is not None:
            self._session.note(loss, learning_rate)
        return self._session.should_stop

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session, self._session = self._session, None
        _entered.remove(self)
        if session is None:
            return
        try:
            if error is None:  # after an exception, the other ranks may never join a collective
                session.take_last()
                session.finish()
        finally:
            session.close()
