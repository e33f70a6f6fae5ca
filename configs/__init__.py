"""Presets, shipped as `aptbench_callback.configs`."""
