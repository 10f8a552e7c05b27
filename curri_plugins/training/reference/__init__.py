"""Finding the reference, and moving it."""
