"""One module for each feature: its callback, which holds the settings, and the components that do the work."""
