"""The optional attributes (traits) of each kind of plugin. A plugin sets one by an attribute or method of that name."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from curri_plugins.plugins.protocols import Example, Loss, PairPicker, RowResult, Source, Traversal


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
    reads_reasoning: bool = True
    """Whether completions include their reasoning, as in TRL. If False, the judge gets only the text after it."""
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


TRAITS_BY_KIND: dict[str, type[CommonTraits]] = {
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
        names = [trait.name for trait in fields(TRAITS_BY_KIND[kind])]
        return cls(**{name: getattr(plugin, name) for name in names if hasattr(plugin, name)})
