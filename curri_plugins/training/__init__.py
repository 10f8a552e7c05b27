"""Runs our callbacks inside a TRL trainer. Start with `run.py`, or with a callback's own file in `features/`."""
