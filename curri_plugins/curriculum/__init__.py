"""From scores to cells, and from cells to the rows of each step. NumPy only."""
