"""Item sets and agent trajectories: loading, building and auditing them."""
