"""The tool-use ladder."""
