"""The jobs that score weights, outside the training process."""
