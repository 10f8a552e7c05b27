"""The plugin system: what a plugin is, how it registers, and how an argument becomes one."""
