"""Builds a `Plugin` from a name, a dict with a name and options, an import path, an instance or a function."""

import functools
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, SupportsIndex

from curri_plugins.base import event_loop, redaction
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.plugins.registry import BUILTIN_PACKAGE, Entry, catalogue
from curri_plugins.plugins.traits import Traits

# The ways to pass a plugin: a name or an import path, a dict with a "name" and options, or a callable.
Spec = str | Mapping[str, Any] | Callable[..., Any]

# Matches "module:attribute".
IMPORT_PATH = re.compile(r"[\w.]{2,}:[\w.]+")

# The arguments that each kind of plugin is called with. They tell a plugin function from a factory.
_CALL_ARGUMENTS = {
    **dict.fromkeys(("prompt_scorer", "pair_scorer"), ("rows", "context")),
    **dict.fromkeys(("selector", "reference_policy", "pair_sampler"), ("context",)),
    "ordering": ("cells",),
    "pair_picker": ("candidates", "context"),
    "generator": ("requests", "context"),
    "judge": ("prompts", "completions", "completion_ids"),
    "loss": ("implicit_rewards", "rewards"),
    "reader": ("records", "context"),
    "filter": ("example",),
}


@dataclass(frozen=True)
class Plugin:
    """A built plugin, with the name and the options that it was built from."""

    kind: str
    name: str
    instance: Any
    options: Mapping[str, Any]
    entry: Entry | None
    """The registry's entry, or None if the plugin was passed as an instance, a function or an import path."""

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')} {self.name!r}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Build a copy from the name and options if the factory returned a function, which cannot be pickled."""
        if self.entry and inspect.isfunction(self.instance):
            return resolve, (self.kind, {"name": self.name, **self.options})
        return super().__reduce_ex__(protocol)

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits.from_plugin(self.kind, self.instance)

    def entered(self) -> AbstractContextManager[Any]:
        """Return a context manager that enters the plugin, if the plugin is a sync or async context manager."""
        if isinstance(self.instance, AbstractContextManager):
            return self.instance
        if isinstance(self.instance, AbstractAsyncContextManager):
            return event_loop.entered(self.instance)
        return nullcontext()

    def describe(self) -> dict[str, Any]:
        """Return the name and options as JSON for the run's files, without secrets or what may change on resume."""
        return json.loads(json.dumps(redaction.redacted({"name": self.name, **self.options}), default=_name_of))

    def cache_key(self) -> Any:
        """Return everything that the plugin's results depend on, as JSON. None means unknown, and turns caching off."""
        package_version = self.entry.package_version if self.entry else None
        identity = [self.kind, self.name, self.traits.version, package_version]
        if self.traits.cache_key:
            key = self.traits.cache_key()
            return None if key is None else [*identity, key]
        try:
            return [*identity, json.dumps(self.options, sort_keys=True)] if self.entry else None
        except TypeError:
            return None


def resolve(kind: str, spec: Spec, **options: Any) -> Plugin:
    """Build the plugin that `spec` describes. If `spec` is a dict, `options` are added to its options."""
    if isinstance(spec, Mapping):
        if not isinstance(spec.get("name"), str):
            raise CurriError(f"A {kind} given as a dict needs a 'name'. {suggest('', catalogue().names(kind))}")
        if twice := sorted(options.keys() & spec.keys()):
            raise CurriError(f"The {kind}'s option {twice[0]!r} is given twice. Keep one.")
        options = {**spec, **options}
        spec = options.pop("name")
    if isinstance(spec, str):
        is_path = IMPORT_PATH.fullmatch(spec) and spec not in catalogue().names(kind)
        entry = Entry(kind, spec, spec, "", "") if is_path else catalogue().find(kind, spec)
        factory = load_factory(entry)
        if _is_plugin_itself(entry, factory, options):
            return _wrap_function(kind, factory, _name_of(factory) if is_path else spec, options)
        return Plugin(kind, spec, _build(entry, factory, options), options, None if is_path else entry)
    if isinstance(spec, type):
        raise CurriError(f"The {kind} {spec.__name__} is a class. Pass an instance: {spec.__name__}().")
    if not callable(spec):
        raise CurriError(f"A {kind} is a name, a dict with a 'name', or a callable, but not a {type(spec).__name__}.")
    name = _name_of(spec)
    if options:
        raise CurriError(
            f"The {kind} {name!r} is already an instance, so it cannot take {sorted(options)}. Remove them."
        )
    return Plugin(kind, name, spec, {}, None)


def load_factory(entry: Entry) -> Callable[..., Any]:
    """Return the entry's factory, and import it first if it is an import path."""
    if not isinstance(entry.factory, str):
        return entry.factory
    try:
        return pkgutil.resolve_name(entry.factory)
    except Exception as error:
        how = "cannot be imported as module:function"
        if entry.package:
            how = f"of {entry.package} cannot be imported from {entry.factory}"
        raise CurriError(f"The {entry.kind} {entry.name!r} {how}: {type(error).__name__}: {error}") from error


def check_options(label: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Raise an error if `options` has one that `factory` does not take, or lacks one that it requires."""
    signature = inspect.signature(factory)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for option in options:
            if option not in signature.parameters:
                shown = re.split("[:=]", str(option))[0]  # In YAML, `api_key:secret` is one name.
                raise CurriError(f"{label} has no option {shown!r}. {suggest(shown, signature.parameters)}")
    try:
        signature.bind(**options)
    except TypeError as error:
        raise CurriError(f"{label} is {error}. Pass a dict with its 'name' and that option.") from None


def distinct_names(names: Sequence[str]) -> list[str]:
    """Append its index to each name that occurs more than once, as in `reward_model[0]`."""
    return [f"{name}[{index}]" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _is_plugin_itself(entry: Entry, found: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Return whether `found` is the plugin itself, rather than a factory that takes only the options."""
    if isinstance(found, type):
        return False
    parameters = inspect.signature(found).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    unmet = [name for name in needed if name not in options]
    if not unmet:
        return not (inspect.isroutine(found) or isinstance(found, functools.partial))
    arguments = _CALL_ARGUMENTS[entry.kind]
    return entry.package != BUILTIN_PACKAGE and (
        unmet[0] in arguments or len(unmet) == len(arguments) or entry.kind == "judge"
    )


def _wrap_function(kind: str, function: Callable[..., Any], name: str, options: Mapping[str, Any]) -> Plugin:
    """Make a plugin from a function, with `options` bound as its keyword arguments."""
    for option in options.keys() - inspect.signature(function).parameters.keys():
        raise CurriError(f"The {kind} {name!r} has no option {re.split('[:=]', str(option))[0]!r}. Remove it.")
    if options:
        traits = vars(function)
        function = functools.partial(function, **options)
        vars(function).update(traits)
    return Plugin(kind, name, function, options, None)


def _build(entry: Entry, factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    label = f"The {entry.kind} {entry.name!r}"
    check_options(label, factory, options)
    plugin = factory(**options)
    if not callable(plugin):
        raise CurriError(f"{label} must be callable, but its factory returned {plugin!r}.")
    return plugin


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)
