"""From a live, sharded model to a checkpoint folder."""
