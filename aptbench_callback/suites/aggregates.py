"""Moved to suites/aptbench/scores.py. Goes once nothing imports it."""

from aptbench_callback.suites.aptbench.scores import definitions, possible_keys, score_aggregates

__all__ = ["definitions", "possible_keys", "score_aggregates"]
