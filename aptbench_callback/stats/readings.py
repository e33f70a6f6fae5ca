"""Moved. Goes once nothing imports it."""

from aptbench_callback.stats.estimates import JackknifeTable
from aptbench_callback.stats.paired import jackknife_table as read
from aptbench_callback.suites.scoring import Array

__all__ = ["Array", "JackknifeTable", "read"]
