"""From the files that people have to the data sets that `DPOTrainer` takes."""
