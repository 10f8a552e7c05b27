"""Finds the installed plugins. Each package is loaded separately, so that a broken one does not affect the others."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import pluggy

from curri_plugins.base.errors import CurriError, suggest, warn
from curri_plugins.plugins import hookspecs

KINDS = (
    "prompt_scorer",
    "pair_scorer",
    "ordering",
    "selector",
    "reference_policy",
    "pair_sampler",
    "pair_picker",
    "generator",
    "judge",
    "loss",
    "reader",
    "filter",
)
# The package name of the built-in plugins.
BUILTIN_PACKAGE = "curri-plugins"

# `factory(**options)` builds a plugin. A factory that is given as "module:attribute" is imported on first use. A
# function that is itself the plugin is accepted too.
Factory = Callable[..., Any] | str


@dataclass(frozen=True)
class Entry:
    """A registered plugin, and the package that registered it."""

    kind: str
    name: str
    factory: Factory
    package: str
    package_version: str


class Registry:
    """The object that a package's `curri_register` hook adds its plugins to.

    Each `add_*` method takes the name that users will pass, and a factory. The factory is called with the user's
    options as keyword arguments, and returns the plugin. It may also be a string `"module:attribute"`, which is
    imported on first use, or a function that is itself the plugin.

    Args:
        package: The name of the package that is registering its plugins.
        package_version: The version of that package, which is part of its plugins' cache keys.

    Example:
        ```python
        import curri_plugins

        def build_row_by_row(backwards=False):
            return lambda cells: sorted(cells, reverse=backwards)

        @curri_plugins.hookimpl
        def curri_register(registry):
            registry.add_ordering("row_by_row", build_row_by_row)
        ```
    """

    def __init__(self, package: str = "", package_version: str = "") -> None:
        self._origin = (package, package_version)
        self._entries: list[Entry] = []

    def add_prompt_scorer(self, name: str, factory: Factory) -> None:
        """Register a `Scorer` for `CurriculumCallback(prompt_scorer=name)`."""
        self._add("prompt_scorer", name, factory)

    def add_pair_scorer(self, name: str, factory: Factory) -> None:
        """Register a `Scorer` for `CurriculumCallback(pair_scorer=name)`."""
        self._add("pair_scorer", name, factory)

    def add_ordering(self, name: str, factory: Factory) -> None:
        """Register an `Ordering` for `CurriculumCallback(ordering=name)`."""
        self._add("ordering", name, factory)

    def add_selector(self, name: str, factory: Factory) -> None:
        """Register a `Selector` for `CurriculumCallback(selector=name)`."""
        self._add("selector", name, factory)

    def add_reference_policy(self, name: str, factory: Factory) -> None:
        """Register a `ReferencePolicy` for `ReferenceUpdateCallback(policy=name)`."""
        self._add("reference_policy", name, factory)

    def add_pair_sampler(self, name: str, factory: Factory) -> None:
        """Register a `PairSampler` for `OnlineSamplingCallback(sampler=name)`."""
        self._add("pair_sampler", name, factory)

    def add_pair_picker(self, name: str, factory: Factory) -> None:
        """Register a `PairPicker` for `OfflineSamplingCallback(picker=name)`."""
        self._add("pair_picker", name, factory)

    def add_generator(self, name: str, factory: Factory) -> None:
        """Register a `Generator` for `OnlineSamplingCallback(generator=name)`."""
        self._add("generator", name, factory)

    def add_judge(self, name: str, factory: Factory) -> None:
        """Register a `Judge` for `OnlineSamplingCallback(judge=name)`."""
        self._add("judge", name, factory)

    def add_loss(self, name: str, factory: Factory) -> None:
        """Register a `Loss` for `GroupCallback(loss=name)`."""
        self._add("loss", name, factory)

    def add_reader(self, name: str, factory: Factory) -> None:
        """Register a `Reader` for `load_preferences(reader=name)`."""
        self._add("reader", name, factory)

    def add_filter(self, name: str, factory: Factory) -> None:
        """Register a `Filter` for `load_preferences(filters=[name])`."""
        self._add("filter", name, factory)

    def _add(self, kind: str, name: str, factory: Factory) -> None:
        if not isinstance(name, str) or not name:
            raise CurriError(f"add_{kind} takes a name first, but was given {name!r}.")
        if not (callable(factory) or (isinstance(factory, str) and ":" in factory)):
            raise CurriError(f"The factory of {name!r} must be a callable or 'module:attribute', not {factory!r}.")
        self._entries.append(Entry(kind, name, factory, *self._origin))


class Catalogue:
    """All registered plugins, and the error of each package that could not be loaded."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.broken: dict[str, str] = {}

    def load(self, point: metadata.EntryPoint, package: str, package_version: str) -> None:
        """Add the plugins of one entry point. A broken package gives a warning instead of an error."""
        registry = Registry(package, package_version)
        try:
            _call_hook(point.load(), registry)
        except (Exception, SystemExit) as error:
            label = f"{point.name!r} of {package}"
            self.broken[label] = f"{type(error).__name__}: {error}"
            warn(f"The plugin {label} is broken and was left out: {self.broken[label]}")
            return
        for entry in registry._entries:
            if rivals := self.named(entry.kind, entry.name):
                outcome = (
                    "the built-in one is used"
                    if rivals[0].package == BUILTIN_PACKAGE
                    else "neither can be used by name"
                )
                warn(f"{rivals[0].package} and {package} both register the {entry.kind} {entry.name!r}; {outcome}.")
            self.entries.append(entry)

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries if entry.kind == kind))

    def named(self, kind: str, name: str) -> list[Entry]:
        return [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]

    def find(self, kind: str, name: str) -> Entry:
        """Return the plugin with this name. A built-in wins a name conflict, and any other conflict is an error."""
        found = self.named(kind, name)
        if not found:
            causes = "".join(f" The plugin {label} may have it, but is broken: {c}" for label, c in self.broken.items())
            raise CurriError(f"There is no {kind} named {name!r}. {suggest(name, self.names(kind))}{causes}")
        if len(found) > 1 and found[0].package != BUILTIN_PACKAGE:
            packages = " and ".join(entry.package for entry in found)
            raise CurriError(f"{packages} each register the {kind} {name!r}. Uninstall one, or pass an instance.")
        return found[0]


@functools.cache
def catalogue() -> Catalogue:
    """Return the built-in plugins and those of all installed packages. They are loaded once per process."""
    found = Catalogue()
    # Built-ins get no package version, so that an upgrade alone does not invalidate caches. Those whose results are
    # cached have a `version` of their own.
    found.load(metadata.EntryPoint("builtin", "curri_plugins.plugins.builtin", hookspecs.PROJECT), BUILTIN_PACKAGE, "")
    for point in sorted(metadata.entry_points(group=hookspecs.PROJECT), key=lambda point: point.value):
        if point.dist:
            found.load(point, point.dist.name, point.dist.version)
        else:
            found.load(point, point.name, "")
    return found


def _call_hook(module: object, registry: Registry) -> None:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    manager.check_pending()  # Raises an error if a hook's name is misspelt.
    if not manager.hook.curri_register.get_hookimpls():
        raise CurriError("it has no function curri_register(registry) under @curri_plugins.hookimpl.")
    manager.hook.curri_register(registry=registry)
