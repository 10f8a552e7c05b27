"""Sampling a round of pairs, judging them and labelling them. Knows nothing of the trainer."""
