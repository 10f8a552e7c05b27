"""The public callbacks. Each checks its arguments, and adds its part to the run's configuration."""
