"""Reads and writes model weights, whether they are whole, sharded or in an adapter."""
