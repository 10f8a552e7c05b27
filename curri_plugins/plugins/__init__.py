"""The plugin system: the interfaces, the registry, and the code that builds and calls plugins."""
