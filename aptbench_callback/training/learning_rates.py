"""Reads a run's learning rates ahead of training, for its forecast."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from aptbench_callback.base.errors import describe
from aptbench_callback.training.private_copy import SharedStateError, private_copy

Rates = list[tuple[int, float]]
_MOST_PLANNED_RATES = 1000
_MOST_CALLS = 2_000_000  # a few seconds


def listed_rates(learning_rates: Iterable[float] | None) -> tuple[Rates, str | None]:
    """The monitor's rates, or why they are left unread."""
    if isinstance(learning_rates, Iterator):
        return [], "reading learning_rates would use that iterator up. Give a list."
    rates = [] if learning_rates is None else list(learning_rates)
    return _sample(rates.__getitem__, len(rates) - 1) if rates else [], None


def planned_rates(scheduler: Any, last_step: int, *, wanted: bool) -> tuple[Rates, str | None]:
    """A scheduler's rates, or why they are left unread. It has neither if it is of another kind.

    Unless a forecast is `wanted`, only transformers' own schedules are read.
    """
    try:
        return _read_ahead(getattr(scheduler, "scheduler", scheduler), last_step, wanted), None
    except SharedStateError as shared:
        problem = f"it uses {shared}, which a copy would share with training"
    except Exception as error:
        problem = f"a copy of it fails ({describe(error)})"
    return [], f"the scheduler cannot be read ahead: {problem}. Use only plain numbers in it."


def _read_ahead(scheduler: Any, last_step: int, wanted: bool) -> Rates:
    if wanted and hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's
        ahead = private_copy(scheduler)

        def rate_at(step: int) -> float:
            ahead.last_batch_iteration = step
            return ahead.get_lr()[0]

        return _sample(rate_at, last_step)
    if getattr(type(scheduler), "get_lr", None) is not LambdaLR.get_lr:
        return []
    base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
    if getattr(getattr(factor, "func", factor), "__module__", "") == "transformers.optimization":
        stock = private_copy(factor)
        return _sample(lambda step: base * stock(step), last_step)
    if not wanted:
        return []
    if last_step > _MOST_CALLS:
        raise ValueError(f"it has over {_MOST_CALLS:,} steps")
    # A function that keeps state must be called as training will call it: once for each new step.
    earlier, later, now = private_copy(factor), private_copy(factor), scheduler.last_epoch
    rates = [base * earlier(step) for step in range(now)] + [float(scheduler.get_last_lr()[0])]
    rates += [base * later(step) for step in range(now + 1, last_step + 1)]
    return _sample(rates.__getitem__, last_step)


def _sample(rate_at: Callable[[int], float], last_step: int) -> Rates:
    steps = sorted({*range(0, last_step, last_step // _MOST_PLANNED_RATES + 1), last_step})
    return [(step, float(rate_at(step))) for step in steps]
