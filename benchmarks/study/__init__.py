"""A seeded study of whether the methods help. `docs/evidence.md` has its design and its results."""
