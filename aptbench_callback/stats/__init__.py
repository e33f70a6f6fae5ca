"""Comparisons and stop rules: functions of run folders."""
