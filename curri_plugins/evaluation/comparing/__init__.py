"""`compare`: tune several recipes alike, and tell whether one is better."""
