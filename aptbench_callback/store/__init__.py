"""The run folder: launches, results and the spool."""
