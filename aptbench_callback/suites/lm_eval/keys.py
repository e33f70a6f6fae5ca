"""The keys `lm_eval/TASK:METRIC`. Results are read without the harness, so a name says it all."""

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from aptbench_callback.suites.base import Key

PREFIX = "lm_eval/"
ACCURACIES = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_SHARES = (*ACCURACIES, "exact_match")
_LOWER, _HIGHER = ".lower", ".higher"


class _Likelihood(NamedTuple):
    aggregation: str  # the name of the harness's function
    amount: str
    size: str | None


_LIKELIHOODS = {
    "bits_per_byte": _Likelihood("bits_per_byte", "bits", "bytes"),
    "byte_perplexity": _Likelihood("weighted_perplexity", "nats", "bytes"),
    "word_perplexity": _Likelihood("weighted_perplexity", "nats", "words"),
    "perplexity": _Likelihood("perplexity", "nats", None),
}
_LOWER_IS_BETTER = {*_LIKELIHOODS, "brier_score", "ter"}


def metric_name(metric: str, filter_name: str, higher: bool | None, values: Iterable[Any]) -> str:
    """A metric whose name would imply the wrong direction or range gets an ending."""
    out_of_range = any(isinstance(v, Real) and not 0 <= float(v) <= 1 for v in values)
    misleads = higher == (metric in _LOWER_IS_BETTER) or (metric in _SHARES and out_of_range)
    if higher is not None and misleads:
        metric += _HIGHER if higher else _LOWER
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def parse_key(name: str) -> Key:
    task, _, label = name.partition(":")
    metric, outermost = label.partition(",")[0], task.count("/") == 1
    lower = metric in _LOWER_IS_BETTER or metric.endswith(_LOWER)
    key = Key(name, task, label, lower_is_better=lower, headline=outermost, featured=outermost)
    if likelihood := _LIKELIHOODS.get(metric):
        is_perplexity = likelihood.amount == "nats"
        return replace(
            key,
            metric=f"{label}.{likelihood.amount}",
            per=likelihood.size and f"{label}.{likelihood.size}",
            bounds=(1 if is_perplexity else 0, math.inf),
            unit=metric.replace("_", " "),
            exponential=is_perplexity,
        )
    return replace(key, bounds=(0, 1), binary=True) if metric in _SHARES else key


def item_metrics(key: Key, aggregation: Any, value: Any) -> dict[str, float]:
    """An item's share of its key. Empty where the harness's aggregate is no sum over items."""
    assert key.metric is not None
    is_builtin = getattr(aggregation, "__module__", "") == "lm_eval.api.metrics"
    function = aggregation.__name__ if is_builtin else None
    likelihood = _LIKELIHOODS.get(key.name.partition(":")[2].partition(",")[0])
    if likelihood is None:
        is_mean = function in ("mean", "brier_score")
        return {key.metric: float(aggregation([value]))} if is_mean else {}
    if function != likelihood.aggregation:
        return {}
    logprob, size = value if key.per else (value, None)
    amount = -float(logprob) / (1 if key.exponential else math.log(2))
    return {key.metric: amount} | ({key.per: float(size or 0)} if key.per else {})
