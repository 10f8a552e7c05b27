"""Code that every other package uses: errors, files, processes, seeds, text, and validation of settings."""
