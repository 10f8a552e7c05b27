"""The one hook."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from curri_plugins.plugins.registry import Registry

PROJECT = "curri_plugins"
"""The name of the pluggy project, and of the entry-point group."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def curri_register(registry: "Registry") -> None:
    """Add this package's plugins, with `registry.add_ordering(name, factory)` and its siblings."""
