"""Turns agent trajectories into items."""
