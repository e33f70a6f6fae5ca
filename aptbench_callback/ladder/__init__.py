"""The tool-use ladder: whole tasks, in six tiers."""
