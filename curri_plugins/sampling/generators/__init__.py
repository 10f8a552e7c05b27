"""Where responses are sampled."""
