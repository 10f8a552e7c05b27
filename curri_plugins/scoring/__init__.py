"""Running a scorer over a data set: each distinct input once, cached, shared among ranks, with progress."""
