"""Is this data any good?"""
