"""From a batch to its loss and metrics."""
