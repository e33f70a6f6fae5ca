"""Checks of an item set."""
