"""Runs an unmodified model on our own token layouts, through the attention interface of transformers."""
