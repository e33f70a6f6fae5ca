"""Item sets: their tasks, their files, and the items to leave out."""
