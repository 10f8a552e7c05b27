"""When the reference moves, the KL check that tells, and moving its weights."""
