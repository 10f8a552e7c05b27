"""The audit, which finds problems in preference data before training."""
