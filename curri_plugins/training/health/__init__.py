"""`HealthCallback`'s part in a run: telling a sound one from a bad one, by its samples and its logs."""
