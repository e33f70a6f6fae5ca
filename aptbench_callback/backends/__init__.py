"""Everything that runs a model. Backends know tokens, not benchmarks."""
