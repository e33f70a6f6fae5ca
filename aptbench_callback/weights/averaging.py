"""Optimizers that keep other weights in the model while it trains than Trainer evaluates.

Their `eval()` puts the right ones in, but `train()` does not restore the old ones bit for bit. So
we call neither, and compute a schedule-free optimizer's average from its state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from aptbench_callback.weights.shards import Shard


class Average(NamedTuple):
    """The weights to score are `parameter.lerp(end, weight)`."""

    end: torch.Tensor
    weight: float


def averages(optimizer: Any, shards: Sequence[Shard]) -> dict[str, Average]:
    """By name, for each parameter that now holds other values than those to score."""
    optimizer, found = _innermost(optimizer), {}
    if not _can_compute(optimizer, shards):
        return {}
    names = {id(shard.parameter): shard.name for shard in shards}
    for group in optimizer.param_groups:
        if not getattr(optimizer, "train_mode", group.get("train_mode")):
            continue
        for parameter in group["params"]:
            state, name = optimizer.state.get(parameter, {}), names[id(parameter)]
            if "x" in state:  # the reference implementations keep the average itself
                found[name] = Average(state["x"], 1.0)
            elif "z" in state:
                momentum = getattr(optimizer, "momentum", None)  # the wrapper's
                momentum = momentum or (group.get("betas") or [group["momentum"]])[0]
                found[name] = Average(state["z"], 1 - 1 / momentum)
    return found


def warning_for(optimizer: Any, shards: Sequence[Shard]) -> str | None:
    optimizer = _innermost(optimizer)
    if not callable(getattr(optimizer, "eval", None)) or _can_compute(optimizer, shards):
        return None
    return (
        f"The optimizer, {type(optimizer).__name__}, has an eval() that may put other weights in "
        "the model, such as an average. They cannot be read here without changing training, so "
        "the scores are those of the training weights. To score the others, save a checkpoint "
        "after optimizer.eval(), and run `aptbench eval` on it."
    )


def _innermost(optimizer: Any) -> Any:
    """Accelerate's wrapper has an eval() of its own, which only passes the call on."""
    while type(optimizer).__module__.startswith(("accelerate.", "deepspeed.")) and (
        inner := getattr(optimizer, "optimizer", None)
    ):
        optimizer = inner
    return optimizer


def _can_compute(optimizer: Any, shards: Sequence[Shard]) -> bool:
    """Not under DeepSpeed or FSDP 1, where the optimizer sees flattened partitions."""
    if not any(kind.__module__.startswith("schedulefree.") for kind in type(optimizer).__mro__):
        return False
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return bool(own) and own <= {id(shard.parameter) for shard in shards}
