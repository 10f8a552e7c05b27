"""A model against a baseline, on held-out data."""
