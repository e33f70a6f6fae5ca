"""One module for each trajectory format."""
