"""Reading and writing weights, whether they are whole, sharded or an adapter."""
