"""What is asked of a checkpoint, and how its responses are scored."""
