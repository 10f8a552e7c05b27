"""The built-in judges, and what a `judge=` argument means."""
