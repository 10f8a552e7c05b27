"""The built-in prompt and pair scorers."""
