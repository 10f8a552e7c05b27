"""The sampling engine, which prompt scorers, KL measurements and online sampling all use."""
