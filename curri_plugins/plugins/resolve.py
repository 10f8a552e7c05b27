"""From a plugin argument (a name, a dict with options, an instance or a function) to the plugin."""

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
from curri_plugins.plugins.registry import OURS, Entry, catalogue
from curri_plugins.plugins.traits import Traits

IMPORT_PATH = re.compile(r"[\w.]{2,}:[\w.]+")
_ARGUMENTS = {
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
"""What each kind of plugin is called with."""

Spec = str | Mapping[str, Any] | Callable[..., Any]


@dataclass(frozen=True)
class Plugin:
    kind: str
    name: str
    instance: Any
    options: Mapping[str, Any]
    entry: Entry | None
    """None for an instance or a function."""

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')} {self.name!r}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Build a copy from the name and options if the factory returned a function, which cannot be pickled."""
        if self.entry and inspect.isfunction(self.instance):
            return resolve, (self.kind, {"name": self.name, **self.options})
        return super().__reduce_ex__(protocol)

    @functools.cached_property
    def traits(self) -> Traits:
        return Traits.of(self.kind, self.instance)

    def entered(self) -> AbstractContextManager[Any]:
        """A scorer or a judge that is a context manager is entered for each spell of its work."""
        if isinstance(self.instance, AbstractContextManager):
            return self.instance
        is_async = isinstance(self.instance, AbstractAsyncContextManager)
        return event_loop.entered(self.instance) if is_async else nullcontext()

    def describe(self) -> dict[str, Any]:
        """Its name and options as JSON, for the run's files; without secrets, or what may change on resume."""
        return json.loads(json.dumps(redaction.public({"name": self.name, **self.options}), default=_name_of))

    def cache_key(self) -> Any:
        """All that its results depend on, as JSON; or None where we cannot know, and so must not cache."""
        identity = [self.kind, self.name, self.traits.version, self.entry and self.entry.package_version]
        if own_key := self.traits.cache_key:
            return None if (key := own_key()) is None else [*identity, key]
        try:
            return [*identity, json.dumps(self.options, sort_keys=True)] if self.entry else None
        except TypeError:
            return None


def distinct_names(names: Sequence[str]) -> list[str]:
    """Adds its position to each name that occurs more than once, as in `reward_model[0]`."""
    return [f"{name}[{index}]" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def resolve(kind: str, spec: Spec, **options: Any) -> Plugin:
    """Build the plugin that `spec` asks for. `options` add to those of a dict."""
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
            return _of_function(kind, factory, _name_of(factory) if is_path else spec, options)
        return Plugin(kind, spec, _build(entry, factory, options), options, None if is_path else entry)
    if isinstance(spec, type):
        raise CurriError(f"The {kind} {spec.__name__} is a class. Pass an instance: {spec.__name__}().")
    if not callable(spec):
        raise CurriError(f"A {kind} is a name, a dict with a 'name', or a callable, but not a {type(spec).__name__}.")
    name = _name_of(spec)
    if options:
        raise CurriError(f"The {kind} {name!r} is built already, so it cannot take {sorted(options)}. Remove them.")
    return Plugin(kind, name, spec, {}, None)


def load_factory(entry: Entry) -> Callable[..., Any]:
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
    """Refuse `options` that `factory` does not take, or that lack one which it needs."""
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


def _is_plugin_itself(entry: Entry, found: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Rather than its factory, which is called with the options alone."""
    if isinstance(found, type):
        return False
    parameters = inspect.signature(found).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not (unmet := [name for name in needed if name not in options]):
        return not (inspect.isroutine(found) or isinstance(found, functools.partial))
    arguments = _ARGUMENTS[entry.kind]
    return entry.package != OURS and (unmet[0] in arguments or len(unmet) == len(arguments) or entry.kind == "judge")


def _of_function(kind: str, function: Callable[..., Any], name: str, options: Mapping[str, Any]) -> Plugin:
    """Its options are its keyword arguments."""
    for option in options.keys() - inspect.signature(function).parameters.keys():
        raise CurriError(f"The {kind} {name!r} has no option {re.split('[:=]', str(option))[0]!r}. Remove it.")
    if options:
        traits, function = vars(function), functools.partial(function, **options)
        vars(function).update(traits)
    return Plugin(kind, name, function, options, None)


def _build(entry: Entry, factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    label = f"The {entry.kind} {entry.name!r}"
    check_options(label, factory, options)
    plugin = factory(**options)
    if not callable(plugin):
        raise CurriError(f"{label} must be callable, but its factory returned {plugin!r}.")
    return plugin
