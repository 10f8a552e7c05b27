"""Loads and runs models: tokenization, the sampling engine, packed attention, and access to weights."""
