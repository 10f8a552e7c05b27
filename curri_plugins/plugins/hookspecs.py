"""The pluggy hook through which a package registers its plugins."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from curri_plugins.plugins.registry import Registry

# The name of the pluggy project, and of the entry-point group.
PROJECT = "curri_plugins"

hookspec = pluggy.HookspecMarker(PROJECT)
# The decorator for a package's `curri_register` function. `Registry` has an example.
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def curri_register(registry: "Registry") -> None:
    """Register a package's plugins, by calling `registry.add_ordering(name, factory)` or another `add_*` method."""
