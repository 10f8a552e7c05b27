"""A prompt's judged responses: sampled, stored or replayed. Knows nothing of the trainer."""
