"""Plain functions from items to requests, and from responses to scores."""
