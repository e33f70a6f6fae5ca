"""Views of the results on disk: the training log and W&B."""
