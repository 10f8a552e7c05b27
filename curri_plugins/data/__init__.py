"""Converts users' files to the datasets that `DPOTrainer` takes: readers, filters and the audit."""
