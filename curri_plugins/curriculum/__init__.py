"""Decides which rows each step trains on: scorers, the grid, orderings and selectors. Independent of the trainer."""
