"""HTML pages, and the paper's analyses."""
