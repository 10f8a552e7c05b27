"""The nouns of the domain and the kinds of plugin. The docstrings are the contracts.

Each kind's optional attributes, such as `state_dict`, are in `traits`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from curri_plugins.base.checks import Per
from curri_plugins.base.text import Row, Text

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Cell = tuple[int, int]
"""A cell (k, m) of the grid, counted from 1. k = 1 has the simplest prompts, m = 1 the clearest pairs."""


class Source(NamedTuple):
    """Where a response comes from: each token is drawn from softmax((a · policy + b · reference logits) / T)."""

    policy: float
    reference: float


POLICY = Source(1.0, 0.0)
REFERENCE = Source(0.0, 1.0)


@dataclass(frozen=True)
class Sample:
    """One sampled response."""

    token_ids: list[int]
    """What was drawn, with the end token if one came. Empty where a server does not tell."""
    log_probs: list[float]
    """Of each token, under its source at temperature 1, untruncated."""
    text: str
    """The tokens decoded, without special tokens."""
    truncated: bool
    """Whether the length limit came before an end token."""
    answer: str | None = None
    """What follows the reasoning, which is empty if that never ended. None if there is no reasoning."""


@dataclass(frozen=True)
class GenerationRequest:
    """One response to be sampled."""

    row: Row
    """With the `prompt`, and perhaps `tools` and `chat_template_kwargs`."""
    seed: int
    max_new_tokens: int
    source: Source = POLICY
    prompt_ids: Sequence[int] | None = None
    """Given where the response will be trained on, and so must follow these very tokens."""


@dataclass(frozen=True)
class GenerationContext:
    temperature: float
    top_k: int | None
    top_p: float | None
    sample_locally: Callable[[Sequence[GenerationRequest]], list[Sample]]
    """The built-in engine, on the models of this process."""


class Generator(Protocol):
    """Returns one sample a request. The same request gives the same sample, as far as the back end allows."""

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext, /) -> Sequence[Sample]: ...


class Generate(Protocol):
    def __call__(
        self,
        prompts: Sequence[Text | Row],
        *,
        samples: int = 1,
        max_new_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Generator | None = None,
    ) -> list[list[Sample]]:
        """Sample responses to each prompt, or row, from a random stream that depends on that prompt alone."""


class HeldOutMargins(Protocol):
    def __call__(
        self, rows: Sequence[Row], trained: Sequence[int], scored: Sequence[int], **options: Any
    ) -> list[float]:
        """Train a small adapter on the `trained` rows with DPO, and return h(chosen) − h(rejected) of the `scored`.

        The options are `learning_rate`, `beta`, `batch_size` and `max_length`, by default the run's; `epochs`; `rank`.
        """


@dataclass(frozen=True)
class ScoringContext:
    """What a scorer may use. The model behind it is the starting one; or, for a round's pairs, the current one."""

    tokenizer: Any
    seed: int
    encode: Callable[[Text | Row], list[int]]
    """The token ids that the model reads for a prompt, or a row, with the chat template applied."""
    generate: Generate
    log_probs: Callable[[Sequence[Text | Row], Sequence[Text]], list[list[float]]]
    """`log_probs(prompts, responses)`: the log-probability of each token of each response, end token included."""
    held_out_margins: HeldOutMargins | None = None
    """For a scorer with `needs_all_rows`."""


class Scorer(Protocol):
    """Gives each row a finite number. For prompts higher is harder; for pairs higher is easier.

    A row's score must not depend on the other rows of its batch. A scorer that is a context manager is entered while
    there are rows to score.
    """

    def __call__(self, rows: Sequence[Row], context: ScoringContext, /) -> Sequence[float | None]: ...


class Ordering(Protocol):
    """Returns the given non-empty cells, each once, in training order.

    An ordering that draws at random takes a keyword `seed`, and is given the run's.
    """

    def __call__(self, cells: list[Cell], /) -> Sequence[Cell]: ...


@dataclass(frozen=True)
class Traversal:
    """The rows to choose from, for a run or for one round of it. A row's id is its place in the dataset."""

    cells: Mapping[Cell, NDArray[np.int64]]
    """The ids in each non-empty cell of the grid, in the order of the ordering."""
    prompt_complexity: NDArray[np.float64]
    distinguishability: NDArray[np.float64]
    """Both by id. They are 0 on an axis that is not scored."""
    first_step: int
    """From 1."""
    step_sizes: NDArray[np.int64]
    """How many rows each of its steps takes."""
    epoch_steps: int
    """How many steps make an epoch."""
    seed: int
    first_copies: NDArray[np.int64] | None = None
    """By id, the first row with the same prompt, in a run that samples its responses. None if there are no copies."""

    @functools.cached_property
    def rows(self) -> NDArray[np.int64]:
        """All the ids, ascending."""
        import numpy as np

        return np.sort(np.concatenate([*self.cells.values()]))


@dataclass(frozen=True)
class SelectionContext:
    """One optimizer step, before it is taken; or a round, for a selector that `follows_rewards`."""

    step: int
    """From 1."""
    size: int
    """How many rows it takes, over all processes."""
    traversal: Traversal
    rng: np.random.Generator
    """Seeded by the run and the step. Draw from nothing else."""


@dataclass(frozen=True)
class RowResult:
    """What a step found of one of its rows, with the weights that it began with."""

    row: int
    loss: float | None
    """In a `DPOTrainer` the preference loss, without an SFT term. None in GRPO and RLOO, which have only a batch's."""
    margin: float | None
    """In implicit reward, as a mean over its pairs. None where all are tied, or the trainer is no `DPOTrainer`."""
    rewards: Sequence[float]
    """Its responses' scores, from the data or the judge. Empty if there are none."""
    rewards_by_function: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The unweighted rewards that each reward function or judge gave to sampled responses, without None and infinite
    ones. Functions that share a name are numbered, as in `reward_model[0]`."""
    has_signal: bool | None = None
    """Whether the rewards of the sampled responses gave the loss a gradient. None where the result has a `loss`."""
    is_masked: bool = False
    """Whether `mask_truncated_completions` left all of its completions out of the loss."""


class Selector(Protocol):
    """Returns the ids of a step's rows: `context.size` of `context.traversal.rows`, of which one may come again.

    Every process makes the same calls, and must choose the same.
    """

    def __call__(self, context: SelectionContext, /) -> Sequence[int] | NDArray[np.int64]: ...


class EstimateKL(Protocol):
    def __call__(
        self,
        *,
        batches: int = 4,
        max_new_tokens: int = 64,
        per: Per = "token",
        to: Literal["reference", "start"] = "reference",
    ) -> float:
        """KL(policy ‖ reference) in nats, on the policy's responses to `batches` steps' worth of stage prompts.

        `to="start"` takes the reference as it was before its first move.
        """


@dataclass(frozen=True)
class ReferenceContext:
    """Where the run stands, just after an optimizer step. Steps and stages count from 1."""

    step: int
    max_steps: int
    stage: int
    stage_step: int
    """Which of its stage's steps this was."""
    stage_steps: int
    """How many steps the stage has."""
    ends_round: bool
    """Whether this was the last step of a round of online sampling."""
    estimate_kl: EstimateKL

    @property
    def ends_stage(self) -> bool:
        return self.stage_step == self.stage_steps


class ReferencePolicy(Protocol):
    """Called after each optimizer step. Returns α from 0 to 1, for reference ← α · policy + (1 − α) · reference.

    `True` is 1 and `False` is 0. It must decide from the context and its own state alone, so that all processes
    decide alike.
    """

    def __call__(self, context: ReferenceContext, /) -> float: ...


@dataclass(frozen=True)
class SamplingContext:
    """One prompt in one round."""

    row: Row
    round: int
    """From 1."""
    rng: np.random.Generator
    """Seeded by the run, the round and the row. Draw from nothing else."""
    reward_scale: float = 1.0
    """What turns a gap between two rewards into the log-odds of the label."""
    reward_margin: float = 1.0
    """How far apart two rewards are taken to lie at most, once they are scaled."""


@dataclass(frozen=True)
class Candidate:
    """One of a prompt's responses."""

    text: str
    reward: float
    """From the judge, or as stored. NaN before it is judged."""
    implicit_reward: float
    """β · log(policy / reference). NaN unless the plugin has `needs_implicit_rewards = True`."""
    source: Source | None = None
    """None for a stored response."""


class Choice(NamedTuple):
    """Two candidates, by their indices. The label, not their order, says which is the better."""

    first: int
    second: int
    weight: float = 1.0
    """Of the pair's loss. Only a plugin with `weigh_loss = True` may change it."""


class PairPicker(Protocol):
    """Picks the pair to train on from two or more scored responses, drawing from the context's generator alone."""

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext, /) -> Choice | tuple[int, int]: ...


class PairSampler(Protocol):
    """Names the sources of a prompt's responses: two, unless it can `pick` among more or trains groups."""

    def __call__(self, context: SamplingContext, /) -> Sequence[Source]: ...


class Judge(Protocol):
    """A reward function in TRL's form: one reward a completion, higher is better, `None` or NaN for no verdict.

    It is given those of `completion_ids`, `trainer_state`, `log_metric`, `log_extra` and the dataset's other columns
    that its signature takes. Its rewards are reused in another run only if it has a `cache_key()`. A judge that is
    a context manager is entered while a round is sampled, and left before training goes on. A judge may be async, as
    may its context manager.
    """

    def __call__(self, prompts: list[Text], completions: list[Text], **columns: Any) -> Sequence[float | None]: ...


class Loss(Protocol):
    """The loss of one group, as a scalar tensor. A batch's loss is the mean over its groups.

    Both arguments have the shape (K,), with K ≥ 2 and the responses in no particular order. `implicit_rewards` is
    β · log(policy / reference) and carries the gradient. `rewards` are the scores, which may all be tied. Where the
    data has only preferences they are ranks, from 0 for the worst.
    """

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Pair:
    """A stated preference. Scores are optional; higher is better."""

    prompt: Text
    chosen: Text
    rejected: Text
    score_chosen: float | None = None
    score_rejected: float | None = None
    record: Row = field(default_factory=dict)
    """The record that it was read from, whose other columns the user may keep."""


@dataclass(frozen=True)
class Ranking:
    """A prompt's responses, each with its score, still to be paired. Higher is better."""

    prompt: Text
    responses: Sequence[tuple[Text, float]]
    record: Row = field(default_factory=dict)
    places: Sequence[str] = ()
    """Of each response, from `context.place()`, if they come from several records."""


@dataclass(frozen=True)
class ReadingContext:
    drop: Callable[[str], None]
    """Count one thing left out, by reason: `drop("deleted message")`. The user is told the totals."""
    place: Callable[[], str] = str
    """Where the record in hand is in the source, as in `data.csv, line 3`."""


class Reader(Protocol):
    """Understands one layout of preference data. Records come parsed, with their top-level keys in lower case."""

    def matches(self, record: Row, /) -> bool:
        """Whether a source that begins with `record` has this layout."""

    def __call__(self, records: Iterable[Row], context: ReadingContext, /) -> Iterable[Pair | Ranking]: ...


class Example(NamedTuple):
    """A pair or a ranking, as a filter sees it in every layout."""

    number: int
    """Its own among the source's examples."""
    prompt: Text
    responses: Sequence[Text]
    """The best first; of a pair, the chosen one."""
    scores: Sequence[float] | None
    """None for a pair that has none."""
    is_pair: bool
    places: Sequence[str]
    """Where each response is in the source."""
    prompt_key: int
    """A 64-bit hash of the prompt, with its tools."""
    response_keys: Sequence[int]
    record: Row


Verdict = str | Mapping[int, str] | None
"""Why to drop a whole example; or why to drop some of its responses, by index; or None, to keep it."""


class Filter(Protocol):
    """Called on each example in turn. A reason is a plural, since the user reads it after a count: `"short prompts"`.

    A pair that loses a response is dropped.
    """

    def __call__(self, example: Example, /) -> Verdict: ...
