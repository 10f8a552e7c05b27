"""Turns the flags and YAML of `curri train` into data, callbacks and a trainer."""
