"""Turns a plugin argument (a name, a dict with options, an instance or a function) into a plugin with its traits."""

import functools
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, SupportsIndex

from curri_plugins.base import errors, event_loop
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.plugins.protocols import Example, Loss, PairPicker, RowResult, Source, Traversal
from curri_plugins.plugins.registry import OURS, Entry, catalogue


@dataclass(frozen=True)
class CommonTraits:
    state_dict: Callable[[], Any] | None = None
    load_state_dict: Callable[[Any], None] | None = None
    """With both, its state is kept in each checkpoint. That must be JSON."""
    version: Any = None
    """Change it when the results change, to leave cached ones behind."""
    cache_key: Callable[[], Any] | None = None
    """Returns JSON that stands for its options in the cache key; or None, to turn caching off."""


@dataclass(frozen=True)
class ScorerTraits(CommonTraits):
    columns: Sequence[str] | None = None
    """It gets only these, once for each distinct set of their values. Without, it gets whole rows: one for each
    distinct prompt, or each pair."""
    optional_columns: Sequence[str] = ()
    of_columns: Callable[..., Any] | None = None
    """The scores of all rows at once, from an array for each of its `columns`, where those hold only numbers."""
    cheap: bool = False
    """Scoring costs less than a look-up would, so every row is scored on every run."""
    uses_model: bool | None = None
    """If False, the starting model is no part of the cache key. If True, that must be a language model."""
    may_abstain: bool = False
    """It may return None for a row, which is counted and given the median score."""
    needs_all_rows: bool = False
    """Its scores do depend on the other rows, so every process gives it all in one call."""
    needs_starting_model: bool = False
    """It cannot score a later round's pairs."""
    saved_as: str | None = None
    """A column that holds its scores. If the data has it, and the scorer was given no option, that is used."""
    zero_is_tie: bool = True
    category_column: str | None = None
    """If that column holds text or labels, each is a bin, for a selector that needs no order among them."""
    sampled_tokens: float = 0
    forward_passes: float = 0
    """Its cost, for `curri plan`: tokens for each prompt, and passes over each row."""
    measures_length: bool = False
    """`curri plan` need not warn that it follows the prompts' lengths."""
    sampling_backend: Any = None
    """That of the generator which it samples with."""


@dataclass(frozen=True)
class SelectorTraits(CommonTraits):
    report: Callable[[Sequence[RowResult]], None] | None = None
    """Called after each step, with a result for each of its rows, from all processes."""
    plan: Callable[[Traversal], Any] | None = None
    """The `Schedule` that it will follow, as `grid` has. That is printed, has stages, and is read ahead."""
    follows_rewards: bool = False
    """It chooses the prompts that are sampled for, from bins of prompt complexity: a step's, or a whole round's. Its
    results have the new responses' rewards, and no loss or margin."""
    followed_reward: str | None = None
    """The name that it looks up in `rewards_by_function`. A run without that reward function raises an error."""


@dataclass(frozen=True)
class ReferencePolicyTraits(CommonTraits):
    moves: bool = True
    """If False, it promises always to return 0, and is not called."""
    why_idle: Callable[[int, bool], str | None] | None = None
    """Given `max_steps` and whether the run has stages, a warning if it would never move."""
    threshold: float | None = None
    per: Literal["token", "sequence"] = "token"
    """What it holds its KL checks to, for the run's log."""
    max_kl: float | Literal["auto"] | None = "auto"
    """Past this KL to the start, the reference stays. `"auto"` is the run's budget, and None lifts the bound."""


@dataclass(frozen=True)
class PickerTraits(CommonTraits):
    needs_implicit_rewards: bool = False
    needs_reference: bool | None = None
    """By default a sampler uses the reference, and a picker does not."""
    anchor: str = "current"
    """`"initial"` to mean the starting reference."""
    weigh_loss: bool = False
    reward_margin: float | None = None
    """The default scale of the labels."""
    reads_reward_scale: bool = False
    """It uses the context's, which then matters under hard labels too."""


@dataclass(frozen=True)
class SamplerTraits(PickerTraits):
    candidates: int = 2
    """How many sources it names."""
    sources: Sequence[Source] | None = None
    """All that it may name, so that a generator which lacks one is refused early."""
    pick: PairPicker | None = None
    """Given those of the responses that the judge has scored."""
    redraw: Callable[..., Sequence[Source] | None] | None = None
    """Given the candidates and the context before judging, the sources of responses to take their place."""
    mixes: bool = False
    """It is meant to draw on both the policy and the reference, so a run that stayed on-policy is reported."""
    proposals: int | None = None
    """Take each mixed source's response from so many of the policy's, by importance weights."""


@dataclass(frozen=True)
class GeneratorTraits(CommonTraits):
    sources: Sequence[Source] | None = None
    """Those that it can sample from, if not all. The others are sampled locally."""
    frozen: bool = False
    """Its weights do not follow the run's."""
    uses_model: bool | None = None
    sampling_backend: Any = None
    """A `Backend` that is sent the policy's weights, as `vllm` has."""


@dataclass(frozen=True)
class JudgeTraits(CommonTraits):
    compares: bool = False
    """It is also given `completion_groups`: completions with the same number are rivals, and their rewards mean
    something only beside each other."""
    reads_reasoning: bool | None = None
    """By default a completion comes without its reasoning, but for TRL's functions that look for its tags."""
    never_negative: bool = False
    """Keeps it from being taken for a safety classifier, whose verdict is a sign."""
    in_steady_use: Callable[[], AbstractContextManager[Any]] = nullcontext
    """That context spans a run which samples at every step."""
    part_names: Sequence[str] = ()
    """The names of the judges whose rewards it combines."""
    latest_parts: Callable[[], Mapping[str, Sequence[float | None]]] | None = None
    """Returns what each of those judges gave to the completions of the latest call, by name."""


@dataclass(frozen=True)
class LossTraits(CommonTraits):
    needs_scores: bool = False
    """The size of a gap matters, so ranks will not do, and such data is refused."""
    on_ranks: Loss | None = None
    """Another loss, to use on such data instead of refusing it."""
    reward_scale: float | str | None = None
    """`"auto"` to be given the scores divided by their spread within a prompt."""


@dataclass(frozen=True)
class ReaderTraits(CommonTraits):
    parses_cells: bool = False
    """Messages and lists that a cell holds as text are parsed for it."""


@dataclass(frozen=True)
class FilterTraits(CommonTraits):
    start: Callable[[], Any] = tuple
    """Called before each source, to forget the last."""
    scan: Callable[[Sequence[Example]], None] | None = None
    """Called first with all the examples that it will be asked about, as a sequence on disk."""
    of_pairs: bool = False
    """It gets the pairs that are made of a ranking, after the other filters, and not the ranking."""
    finding_within_a_row: str | None = None
    """What `audit` calls it where only a part of a row is dropped."""


_BY_KIND: dict[str, type[CommonTraits]] = {
    "prompt_scorer": ScorerTraits,
    "pair_scorer": ScorerTraits,
    "ordering": CommonTraits,
    "selector": SelectorTraits,
    "reference_policy": ReferencePolicyTraits,
    "pair_sampler": SamplerTraits,
    "pair_picker": PickerTraits,
    "generator": GeneratorTraits,
    "judge": JudgeTraits,
    "loss": LossTraits,
    "reader": ReaderTraits,
    "filter": FilterTraits,
}


@dataclass(frozen=True)
class Traits(
    ScorerTraits,
    SelectorTraits,
    ReferencePolicyTraits,
    SamplerTraits,
    GeneratorTraits,
    JudgeTraits,
    LossTraits,
    ReaderTraits,
    FilterTraits,
):
    """Of one plugin. Those of other kinds keep their defaults, whatever attributes it happens to have."""

    @classmethod
    def of(cls, kind: str, plugin: Any) -> Self:
        return cls(
            **{each.name: getattr(plugin, each.name) for each in fields(_BY_KIND[kind]) if hasattr(plugin, each.name)}
        )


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
        return json.loads(json.dumps(errors.redacted({"name": self.name, **self.options}), default=_name_of))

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
