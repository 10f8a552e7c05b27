"""Loading and running a model: the sampling engine, packed attention, and sharded weights."""
