"""The APTBench suite."""
