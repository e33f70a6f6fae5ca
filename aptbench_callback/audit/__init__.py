"""Checks the quality of an item set."""
