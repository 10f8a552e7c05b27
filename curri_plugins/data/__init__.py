"""From the files that people have to the datasets that `DPOTrainer` takes: readers, filters and the audit."""
