"""Builds items from trajectories."""
