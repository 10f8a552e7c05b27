"""The built-in readers, one for each layout of preference data."""
