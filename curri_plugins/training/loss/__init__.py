"""Computes the loss and the metrics of a batch of groups or soft-labelled pairs, inside `DPOTrainer`."""
