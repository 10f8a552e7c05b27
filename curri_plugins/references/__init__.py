"""Reference model updates, KL measurements, and the learning rate controller for a KL target."""
