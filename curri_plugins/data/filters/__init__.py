"""The built-in filters. The audit's findings of the same names are what they would drop."""
