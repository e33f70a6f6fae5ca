"""Moved. Goes once nothing imports it."""

from aptbench_callback.stats.compare import largest_changes

__all__ = ["largest_changes"]
