"""Typed records and where they are kept: settings, items, results, the spool."""
