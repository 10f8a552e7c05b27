"""Running a scorer over a dataset: each distinct input once, cached, shared among ranks, with progress."""
