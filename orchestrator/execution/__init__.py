"""Running each job exactly once, and estimating the cost of a run."""
