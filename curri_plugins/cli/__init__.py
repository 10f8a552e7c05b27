"""The `curri` command."""
