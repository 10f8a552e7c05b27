"""Provides each prompt's scored responses: sampled, from offline data, or replayed. Independent of the trainer."""
