"""What every part shares: errors, files, processes, seeds, text, and checks on settings."""
