"""Where a step's groups come from, and how they become a batch."""
