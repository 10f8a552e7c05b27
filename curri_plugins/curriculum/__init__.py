"""Which rows each step trains on: scorers, the grid, orderings and selectors. Knows nothing of the trainer."""
