"""Moved. Goes once nothing imports it."""

from aptbench_callback.stats.curves import Mix, like_curves, open_mixes, run_names

__all__ = ["Mix", "like_curves", "open_mixes", "run_names"]
