"""Builds a `Plugin` from a user's argument, and declares the optional attributes (traits) of each kind of plugin.

The argument is a name, a dict with a name and options, an import path, an instance or a function. A plugin sets a trait
by having an attribute or a method with that name.
"""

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
class CommonTraits:
    """Optional attributes of every kind of plugin."""

    state_dict: Callable[[], Any] | None = None
    load_state_dict: Callable[[Any], None] | None = None
    """Each checkpoint saves the state of a plugin that has both methods. The state must be JSON-serializable."""
    version: Any = None
    """Change this when the plugin's results change, so that older cached results are not reused."""
    cache_key: Callable[[], Any] | None = None
    """Returns a JSON value that replaces the plugin's options in the cache key, or None to turn caching off."""


@dataclass(frozen=True)
class ScorerTraits(CommonTraits):
    """Optional attributes of a prompt scorer or a pair scorer."""

    columns: Sequence[str] | None = None
    """The columns that the scorer requires. It receives only these, once for each distinct set of values.

    If None, it receives whole rows: one for each distinct prompt, or for each pair.
    """
    optional_columns: Sequence[str] = ()
    """Further columns that the scorer receives if the dataset has them."""
    of_columns: Callable[..., Any] | None = None
    """Scores all rows at once, from one array for each of `columns`. Used if those hold only finite numbers."""
    cheap: bool = False
    """Whether scoring is faster than a cache lookup. If so, every row is scored in every run."""
    uses_model: bool | None = None
    """Whether the initial model is part of the cache key. If True, it must be a language model."""
    may_abstain: bool = False
    """Whether the scorer may return None for a row. Such rows are counted, and get the median score."""
    needs_all_rows: bool = False
    """Whether a score depends on the other rows. If so, every process passes all rows in one call."""
    needs_starting_model: bool = False
    """Whether the scorer needs the initial model, and so cannot score the pairs of later rounds."""
    saved_as: str | None = None
    """A column with precomputed scores. It is used if the dataset has it and the scorer was given no options."""
    zero_is_tie: bool = True
    """Whether a pair with a score of 0 has no preference, so that `ties="spread"` applies to it by default."""
    category_column: str | None = None
    """A column whose text or class labels each become a bin, for a selector that does not need ordered bins."""
    sampled_tokens: float = 0
    """The number of tokens sampled for each prompt, for the cost estimate of `curri plan`."""
    forward_passes: float = 0
    """The number of forward passes over each row, for the same estimate."""
    measures_length: bool = False
    """Whether the scores are meant to follow prompt length, so that `curri plan` does not warn about it."""
    sampling_backend: Any = None
    """The `sampling_backend` of the generator that the scorer samples with."""


@dataclass(frozen=True)
class SelectorTraits(CommonTraits):
    """Optional attributes of a selector."""

    report: Callable[[Sequence[RowResult]], None] | None = None
    """Called after each step with one result for each of the step's rows, gathered from all processes."""
    plan: Callable[[Traversal], Any] | None = None
    """Returns the `Schedule` that the selector will follow, as the selector `grid` does.

    The schedule is printed, gives the run its stages, and lets the data loader prefetch.
    """
    follows_rewards: bool = False
    """Whether the selector chooses which prompts to sample completions for, for a step or for a whole round.

    Its cells are bins of prompt complexity. Its results have the new completions' rewards, and no loss or margin.
    """
    followed_reward: str | None = None
    """The name that the selector reads in `rewards_by_function`. A run without that function raises an error."""


@dataclass(frozen=True)
class ReferencePolicyTraits(CommonTraits):
    """Optional attributes of a reference policy."""

    moves: bool = True
    """Whether the plugin ever updates the reference model. If False, it must return 0, and is not called."""
    why_idle: Callable[[int, bool], str | None] | None = None
    """Takes `max_steps` and whether the run has stages. Returns a warning if the reference would never move."""
    threshold: float | None = None
    """The value that the plugin compares its KL estimates with, for the run's log."""
    per: Literal["token", "sequence"] = "token"
    """Whether the plugin's KL values are per token or per sequence."""
    max_kl: float | Literal["auto"] | None = "auto"
    """The KL to the initial model above which the reference model is no longer updated.

    `"auto"` uses the run's KL budget, and None removes the limit.
    """


@dataclass(frozen=True)
class PickerTraits(CommonTraits):
    """Optional attributes of a pair picker or a pair sampler."""

    needs_implicit_rewards: bool = False
    """Whether to compute `Candidate.implicit_reward`, which runs the policy and the reference model."""
    needs_reference: bool | None = None
    """Whether the plugin uses the reference model. By default a sampler does, and a picker does not."""
    anchor: str = "current"
    """Which reference model the plugin uses: the `"current"` one, or the `"initial"` one from before any update."""
    weigh_loss: bool = False
    """Whether the plugin may return a `Choice` with a weight other than 1."""
    reward_margin: float | None = None
    """The default `reward_scale` of the labels."""
    reads_reward_scale: bool = False
    """Whether the plugin uses `context.reward_scale`, which then matters with hard labels too."""


@dataclass(frozen=True)
class SamplerTraits(PickerTraits):
    """Optional attributes of a pair sampler, in addition to those of a picker."""

    candidates: int = 2
    """The number of sources that the sampler returns for a prompt."""
    sources: Sequence[Source] | None = None
    """Every source that the sampler may return, so that a generator that lacks one raises an error early."""
    pick: PairPicker | None = None
    """Picks the pair to train on from the completions that the judge has scored."""
    redraw: Callable[..., Sequence[Source] | None] | None = None
    """Called with the candidates and the context before judging. Returns sources to replace them from, or None."""
    mixes: bool = False
    """Whether the sampler should use both the policy and the reference. If so, a run that stays on-policy warns."""
    proposals: int | None = None
    """The number of policy completions from which a mixed source's completion is drawn, by importance weights."""


@dataclass(frozen=True)
class GeneratorTraits(CommonTraits):
    """Optional attributes of a generator."""

    sources: Sequence[Source] | None = None
    """The sources that the generator can sample from, or None for all. Other sources are sampled locally."""
    frozen: bool = False
    """Whether the generator's weights stay the same while the policy is trained."""
    uses_model: bool | None = None
    """Whether a scorer that samples with this generator needs the local model. None counts as True."""
    sampling_backend: Any = None
    """A `Backend` that receives the policy's weights, as the generator `vllm` has."""


@dataclass(frozen=True)
class JudgeTraits(CommonTraits):
    """Optional attributes of a judge."""

    compares: bool = False
    """Whether the judge compares completions with each other. If so, it also receives `completion_groups`.

    Completions with the same number there compete, and their rewards are comparable only within that group.
    """
    reads_reasoning: bool | None = None
    """Whether completions include their reasoning. By default, only TRL's functions that check its tags get it."""
    never_negative: bool = False
    """Whether no reward is negative. Such a judge is not taken for a safety classifier, whose verdict is a sign."""
    in_steady_use: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Returns a context manager that stays entered throughout a run that samples at every step."""
    part_names: Sequence[str] = ()
    """The names of the judges whose rewards this judge combines."""
    latest_parts: Callable[[], Mapping[str, Sequence[float | None]]] | None = None
    """Returns the rewards that each of those judges gave in the latest call, by name."""


@dataclass(frozen=True)
class LossTraits(CommonTraits):
    """Optional attributes of a loss."""

    needs_scores: bool = False
    """Whether the size of a reward gap matters. If so, data that has only ranks raises an error."""
    on_ranks: Loss | None = None
    """A loss to use on data that has only ranks, instead of raising that error."""
    reward_scale: float | str | None = None
    """Set this to `"auto"` to receive the scores divided by their standard deviation within prompts."""


@dataclass(frozen=True)
class ReaderTraits(CommonTraits):
    """Optional attributes of a reader."""

    parses_cells: bool = False
    """Whether messages and lists that a table stores as text are parsed before the reader receives them."""


@dataclass(frozen=True)
class FilterTraits(CommonTraits):
    """Optional attributes of a filter."""

    start: Callable[[], Any] = tuple
    """Called before each data source, so that the filter can reset its state."""
    scan: Callable[[Sequence[Example]], None] | None = None
    """Called before filtering with all the examples that the filter will see, as a sequence backed by a file."""
    of_pairs: bool = False
    """Whether the filter runs after the others, on the pairs made from a ranking instead of on the ranking."""
    finding_within_a_row: str | None = None
    """The name of the finding in `audit` if only a part of a row is dropped."""


_TRAITS_BY_KIND: dict[str, type[CommonTraits]] = {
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
    """The traits of one plugin. Traits of other kinds keep their defaults, even if the plugin has such attributes."""

    @classmethod
    def from_plugin(cls, kind: str, plugin: Any) -> Self:
        names = [trait.name for trait in fields(_TRAITS_BY_KIND[kind])]
        return cls(**{name: getattr(plugin, name) for name in names if hasattr(plugin, name)})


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
        return json.loads(json.dumps(errors.redacted({"name": self.name, **self.options}), default=_name_of))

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
        raise CurriError(f"The {kind} {name!r} is built already, so it cannot take {sorted(options)}. Remove them.")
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
    return entry.package != OURS and (unmet[0] in arguments or len(unmet) == len(arguments) or entry.kind == "judge")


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
