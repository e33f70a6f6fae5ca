"""Reads a run's learning rates ahead of training, for its forecast."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MOST_PLANNED_RATES = 1000


def sample_rates(rate_at: Callable[[int], float], last_step: int) -> list[tuple[int, float]]:
    steps = sorted({*range(0, last_step, last_step // _MOST_PLANNED_RATES + 1), last_step})
    return [(step, float(rate_at(step))) for step in steps]


def planned_rates(scheduler: Any, last_step: int, *, wanted: bool) -> list[tuple[int, float]]:
    """Reads ahead on a copy. A user's own function might keep state, so only if it is `wanted`."""
    with suppress(Exception):  # a scheduler of another kind
        ahead = copy.copy(getattr(scheduler, "scheduler", scheduler))
        if hasattr(ahead, "last_batch_iteration"):  # DeepSpeed's

            def rate_at(step: int) -> float:
                ahead.last_batch_iteration = step
                return ahead.get_lr()[0]

            return sample_rates(rate_at, last_step) if wanted else []
        factor = ahead.lr_lambdas[0]
        if wanted or getattr(factor, "func", factor).__module__ == "transformers.optimization":
            return sample_rates(lambda step: ahead.base_lrs[0] * factor(step), last_step)
    return []
