"""The official manifest and the built-in items, shipped as `aptbench_callback.items`."""
