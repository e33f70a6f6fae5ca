"""Reads agent trajectories, in each format that we know."""
