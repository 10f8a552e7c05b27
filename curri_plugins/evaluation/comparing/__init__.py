"""`compare`: tunes several configurations with the same search, and tests whether one is better."""
