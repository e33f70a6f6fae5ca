"""Bits per byte of successful agent runs."""
