"""The plugin interfaces, and the objects that plugins receive and return.

Each protocol describes one kind of plugin. A plugin does not inherit from its protocol: any function or callable object
with the same signature works. `curri_plugins.testing` has a check for each kind.

A plugin may also define optional attributes, called traits, such as `state_dict` or `needs_scores`. The `*Traits`
classes in `curri_plugins.plugins.resolve` list them for each kind.

Two type aliases appear throughout. `Text` is a string or a list of chat messages, and `Row` is a dataset row.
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

# A cell (k, m) of the curriculum's grid, counted from 1. k = 1 has the simplest prompts, and m = 1 the clearest pairs.
Cell = tuple[int, int]
# What a filter returns: a reason to drop the whole example, reasons to drop some of its responses by their index, or
# None to keep it.
Verdict = str | Mapping[int, str] | None


class Source(NamedTuple):
    """The mix of the policy and the reference model that a completion is sampled from.

    Each token is drawn from softmax((a · policy logits + b · reference logits) / temperature).

    Args:
        policy: The weight a of the policy's logits.
        reference: The weight b of the reference model's logits.

    Example:
        ```python
        on_policy = Source(policy=1, reference=0)
        halfway = Source(policy=0.5, reference=0.5)
        ```
    """

    policy: float
    reference: float


POLICY = Source(1.0, 0.0)
REFERENCE = Source(0.0, 1.0)


@dataclass(frozen=True)
class Sample:
    """One sampled completion.

    Args:
        token_ids: The sampled tokens, including the EOS token if there was one. Empty if a server does not return them.
        log_probs: The log-probability of each token under its source, at temperature 1 and without top-k or top-p.
        text: The decoded tokens, without special tokens.
        truncated: Whether the completion reached the length limit before an EOS token.
        answer: The text after the model's reasoning. Empty if the reasoning never ended, and `None` if the completion
            has no reasoning.

    Example:
        ```python
        def finished_texts(samples):
            return [sample.text for sample in samples if not sample.truncated]
        ```
    """

    token_ids: list[int]
    log_probs: list[float]
    text: str
    truncated: bool
    answer: str | None = None


@dataclass(frozen=True)
class GenerationRequest:
    """A request to a `Generator` for one completion.

    Args:
        row: The dataset row. It has a `prompt`, and may have `tools` and `chat_template_kwargs`.
        seed: The random seed for this completion.
        max_new_tokens: The maximum number of tokens to generate.
        source: The mix of models to sample from. By default, the policy alone.
        prompt_ids: The tokenized prompt. Always set if the completion will be trained on, because it must then continue
            exactly these tokens.

    Example:
        ```python
        GenerationRequest({"prompt": "Greet me."}, seed=0, max_new_tokens=64)
        ```
    """

    row: Row
    seed: int
    max_new_tokens: int
    source: Source = POLICY
    prompt_ids: Sequence[int] | None = None


@dataclass(frozen=True)
class GenerationContext:
    """The sampling settings that a `Generator` receives with its requests.

    Args:
        temperature: The sampling temperature.
        top_k: The number of most likely tokens to sample from, or `None` for no limit.
        top_p: The cumulative probability for nucleus sampling, or `None` for no limit.
        sample_locally: A function that answers requests with the built-in engine, using the models of this process.

    Example:
        ```python
        def logging_generator(requests, context):
            print(f"Sampling {len(requests)} completions at temperature {context.temperature}")
            return context.sample_locally(requests)
        ```
    """

    temperature: float
    top_k: int | None
    top_p: float | None
    sample_locally: Callable[[Sequence[GenerationRequest]], list[Sample]]


class Generator(Protocol):
    """A plugin that samples completions, for example on an inference server.

    The same request must give the same sample, as far as the backend allows.

    Args:
        requests: The completions to sample.
        context: The sampling settings, and the built-in engine.

    Returns:
        One `Sample` for each request, in order, with at most the request's `max_new_tokens` tokens.

    Example:
        ```python
        from dataclasses import replace

        def at_most_64_tokens(requests, context):
            shorter = [replace(request, max_new_tokens=min(request.max_new_tokens, 64)) for request in requests]
            return context.sample_locally(shorter)
        ```
    """

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext, /) -> Sequence[Sample]: ...


class Generate(Protocol):
    """The signature of `ScoringContext.generate`."""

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
        """Sample completions for each prompt. A prompt's random seed does not depend on the other prompts.

        Args:
            prompts: The prompts, or dataset rows with a `prompt` column.
            samples: The number of completions for each prompt.
            max_new_tokens: The maximum number of tokens in a completion.
            temperature: The sampling temperature.
            top_k: The number of most likely tokens to sample from, or `None` for no limit.
            top_p: The cumulative probability for nucleus sampling, or `None` for no limit.
            generator: The generator to sample with. By default, the built-in engine.

        Returns:
            A list of `samples` completions for each prompt.
        """


class HeldOutMargins(Protocol):
    """The signature of `ScoringContext.held_out_margins`."""

    def __call__(
        self, rows: Sequence[Row], trained: Sequence[int], scored: Sequence[int], **options: Any
    ) -> list[float]:
        """Train a small adapter with DPO on some rows, and return its reward margins on others.

        Args:
            rows: All the rows.
            trained: The indices of the rows to train on.
            scored: The indices of the rows to score.
            **options: `learning_rate`, `beta`, `batch_size` and `max_length`, which default to the run's values, and
                `epochs` and the adapter's `rank`.

        Returns:
            For each index in `scored`, the implicit reward of the chosen response minus that of the rejected one.
        """


@dataclass(frozen=True)
class ScoringContext:
    """The tokenizer and the model functions that a `Scorer` may use.

    The functions use the initial model. When the pairs of a sampling round are scored, they use the current policy.

    Args:
        tokenizer: The model's tokenizer, or `None` if the data is scored without a model.
        seed: The run's random seed.
        encode: `encode(prompt)` returns the token ids of a prompt or a row, with the chat template applied.
        generate: `generate(prompts, samples=..., ...)` returns a list of `Sample` objects for each prompt.
        log_probs: `log_probs(prompts, responses)` returns the log-probability of each token of each response, including
            the EOS token.
        held_out_margins: `held_out_margins(rows, trained, scored)` trains an adapter on some rows and scores others.
            Only a scorer with `needs_all_rows = True` receives it.

    Example:
        ```python
        def completion_length(rows, context):
            return [len(samples[0].token_ids) for samples in context.generate(rows, max_new_tokens=256)]
        ```
    """

    tokenizer: Any
    seed: int
    encode: Callable[[Text | Row], list[int]]
    generate: Generate
    log_probs: Callable[[Sequence[Text | Row], Sequence[Text]], list[list[float]]]
    held_out_margins: HeldOutMargins | None = None


class Scorer(Protocol):
    """A plugin that rates the difficulty of prompts or of preference pairs, for the curriculum.

    A prompt scorer gives harder prompts higher scores. A pair scorer gives easier (clearer) pairs higher scores.

    A row's score must not depend on the other rows in the batch, unless the scorer sets `needs_all_rows = True`. If the
    scorer is a context manager, it is entered while there are rows to score.

    Args:
        rows: A batch of dataset rows.
        context: The tokenizer, and functions that run the model.

    Returns:
        One finite number for each row. A scorer with `may_abstain = True` may return `None` for a row.

    Example:
        ```python
        def prompt_length(rows, context):
            return [len(context.encode(row)) for row in rows]
        ```
    """

    def __call__(self, rows: Sequence[Row], context: ScoringContext, /) -> Sequence[float | None]: ...


class Ordering(Protocol):
    """A plugin that decides in which order the curriculum visits the cells of its grid.

    An ordering that is random must take a keyword argument `seed`, which receives the run's seed.

    Args:
        cells: The non-empty cells, as pairs (k, m) counted from 1. k = 1 has the simplest prompts, and m = 1 the
            clearest pairs.

    Returns:
        Each of the cells exactly once, in training order.

    Example:
        ```python
        def by_harder_axis(cells):
            return sorted(cells, key=lambda cell: (max(cell), sum(cell)))
        ```
    """

    def __call__(self, cells: list[Cell], /) -> Sequence[Cell]: ...


@dataclass(frozen=True)
class Traversal:
    """The rows that a `Selector` chooses from, and the steps to fill, for a whole run or for one round.

    A row's id is its index in the dataset.

    Args:
        cells: The row ids in each non-empty cell of the grid. The cells are in the order that the `Ordering` gave.
        prompt_complexity: The prompt scorer's scores, indexed by row id. All 0 if prompts are not scored.
        distinguishability: The pair scorer's scores, indexed by row id. All 0 if pairs are not scored.
        first_step: The traversal's first optimizer step, counted from 1.
        step_sizes: The number of rows in each of the traversal's steps.
        epoch_steps: The number of steps in an epoch.
        seed: The seed for random choices that span the whole traversal.
        first_copies: For each row id, the id of the first row with the same prompt. `None` if no prompt is repeated, or
            if the run does not sample completions.

    Example:
        ```python
        def from_the_first_cell(context):
            first_cell = next(iter(context.traversal.cells.values()))
            return context.rng.choice(first_cell, context.size)
        ```
    """

    cells: Mapping[Cell, NDArray[np.int64]]
    prompt_complexity: NDArray[np.float64]
    distinguishability: NDArray[np.float64]
    first_step: int
    step_sizes: NDArray[np.int64]
    epoch_steps: int
    seed: int
    first_copies: NDArray[np.int64] | None = None

    @functools.cached_property
    def rows(self) -> NDArray[np.int64]:
        """The ids of all rows in the cells, in ascending order."""
        import numpy as np

        return np.sort(np.concatenate([*self.cells.values()]))


@dataclass(frozen=True)
class SelectionContext:
    """The optimizer step that a `Selector` chooses rows for.

    A selector with `follows_rewards = True` may be asked for the prompts of a whole round instead of one step.

    Args:
        step: The step that is about to be taken, counted from 1.
        size: The number of rows to choose, over all processes.
        traversal: The rows to choose from, with their cells and scores.
        rng: A random generator, seeded by the run and the step. Use no other source of randomness.

    Example:
        ```python
        def in_dataset_order(context):
            rows = context.traversal.rows
            start = (context.step - 1) * context.size
            return [rows[(start + offset) % len(rows)] for offset in range(context.size)]
        ```
    """

    step: int
    size: int
    traversal: Traversal
    rng: np.random.Generator


@dataclass(frozen=True)
class RowResult:
    """The result of one row in a training step, which a `Selector` receives through its `report` method.

    All values are computed with the weights from before the step's update.

    Args:
        row: The row's id.
        loss: The row's loss. In `DPOTrainer` this is the preference loss, without an SFT term. `None` in GRPO and RLOO,
            which only have a loss for the whole batch.
        margin: The implicit reward margin, averaged over the row's pairs. `None` if all its responses are tied, or if
            the trainer is not a `DPOTrainer`.
        rewards: The rewards of the row's responses, from the data or the judge. Empty if there are none.
        rewards_by_function: The unweighted rewards that each reward function or judge gave to the sampled completions,
            without `None` and infinite values. Functions that share a name are numbered, as in `reward_model[0]`.
        has_signal: Whether the rewards of the sampled completions gave the loss a gradient. `None` if the result has a
            `loss`.
        is_masked: Whether `mask_truncated_completions` left all of the row's completions out of the loss.

    Example:
        ```python
        def misranked_rows(results):
            return [result.row for result in results if result.margin is not None and result.margin < 0]
        ```
    """

    row: int
    loss: float | None
    margin: float | None
    rewards: Sequence[float]
    rewards_by_function: Mapping[str, Sequence[float]] = field(default_factory=dict)
    has_signal: bool | None = None
    is_masked: bool = False


class Selector(Protocol):
    """A plugin that chooses the rows of each optimizer step.

    Every process makes the same calls and must choose the same rows, so draw random numbers only from `context.rng`. To
    learn from training, define `report(results)`, which receives a `RowResult` for each row after each step. To keep
    state in checkpoints, define `state_dict()` and `load_state_dict(state)`.

    Args:
        context: The step, and the rows to choose from.

    Returns:
        `context.size` row ids from `context.traversal.rows`. An id may appear more than once.

    Example:
        ```python
        def uniformly(context):
            return context.rng.choice(context.traversal.rows, context.size)
        ```
    """

    def __call__(self, context: SelectionContext, /) -> Sequence[int] | NDArray[np.int64]: ...


class EstimateKL(Protocol):
    """The signature of `ReferenceContext.estimate_kl`."""

    def __call__(
        self,
        *,
        batches: int = 4,
        max_new_tokens: int = 64,
        per: Per = "token",
        to: Literal["reference", "start"] = "reference",
    ) -> float:
        """Estimate KL(policy ‖ reference) on completions that the policy samples for the current stage's prompts.

        Args:
            batches: The number of prompts to use, in units of one optimizer step's batch.
            max_new_tokens: The maximum number of tokens in a completion.
            per: Whether to report the KL per `"token"` or per `"sequence"`.
            to: `"reference"` for the current reference model, or `"start"` for the reference model as it was before its
                first update.

        Returns:
            The KL divergence in nats.
        """


@dataclass(frozen=True)
class ReferenceContext:
    """The state of the run just after an optimizer step, as a `ReferencePolicy` receives it.

    Args:
        step: The step that was just taken, counted from 1.
        max_steps: The total number of steps in the run.
        stage: The curriculum stage of this step, counted from 1.
        stage_step: The position of this step within its stage, counted from 1.
        stage_steps: The number of steps in the stage.
        ends_round: Whether this was the last step of a round of online sampling.
        estimate_kl: A function that samples from the policy and returns KL(policy ‖ reference) in nats.

    Example:
        ```python
        def every_100_steps(context):
            return context.step % 100 == 0
        ```
    """

    step: int
    max_steps: int
    stage: int
    stage_step: int
    stage_steps: int
    ends_round: bool
    estimate_kl: EstimateKL

    @property
    def ends_stage(self) -> bool:
        """Whether this was the last step of its stage."""
        return self.stage_step == self.stage_steps


class ReferencePolicy(Protocol):
    """A plugin that decides, after each optimizer step, how far to move the reference model towards the policy.

    It must decide from the context and its own state alone, so that all processes make the same decision.

    Args:
        context: The state of the run.

    Returns:
        The weight α, from 0 to 1, in the update reference ← α · policy + (1 − α) · reference. `True` means 1, and
            `False` means 0.

    Example:
        ```python
        def halfway_if_drifted(context):
            return 0.5 if context.ends_stage and context.estimate_kl() > 0.1 else 0.0
        ```
    """

    def __call__(self, context: ReferenceContext, /) -> float: ...


@dataclass(frozen=True)
class SamplingContext:
    """One prompt in one round, as a `PairSampler` or a `PairPicker` receives it.

    Args:
        row: The prompt's dataset row.
        round: The round, counted from 1.
        rng: A random generator, seeded by the run, the round and the row. Use no other source of randomness.
        reward_scale: The factor that turns the gap between two rewards into the log-odds of the label.
        reward_margin: The assumed upper bound on the gap between two rewards, after scaling.

    Example:
        ```python
        def on_policy_after_round_one(context):
            other = Source(0, 1) if context.round == 1 else Source(1, 0)
            return [Source(1, 0), other]
        ```
    """

    row: Row
    round: int
    rng: np.random.Generator
    reward_scale: float = 1.0
    reward_margin: float = 1.0


@dataclass(frozen=True)
class Candidate:
    """One of the responses to a prompt, from which a pair is picked.

    Args:
        text: The response.
        reward: The reward from the judge, or the score from offline data. NaN if the response is not judged yet.
        implicit_reward: β · log(policy / reference) of the response. NaN unless the plugin sets `needs_implicit_rewards
            = True`.
        source: The mix of models that the response was sampled from, or `None` for offline data.

    Example:
        ```python
        def shortest_and_longest(candidates, context):
            ranked = sorted(range(len(candidates)), key=lambda index: len(candidates[index].text))
            return Choice(ranked[0], ranked[-1])
        ```
    """

    text: str
    reward: float
    implicit_reward: float
    source: Source | None = None


class Choice(NamedTuple):
    """The two candidates that a `PairPicker` picks.

    Their order does not say which is better. The label, which comes from their rewards, decides that.

    Args:
        first: The index of one candidate.
        second: The index of a different candidate.
        weight: The factor on the pair's loss. Only a plugin with `weigh_loss = True` may use a value other than 1.

    Example:
        ```python
        def first_and_last(candidates, context):
            return Choice(first=0, second=len(candidates) - 1)
        ```
    """

    first: int
    second: int
    weight: float = 1.0


class PairPicker(Protocol):
    """A plugin that picks the pair to train on from a prompt's scored responses.

    Args:
        candidates: Two or more responses, with their rewards.
        context: The prompt and the round. Draw random numbers only from `context.rng`.

    Returns:
        A `Choice`, or a tuple of two different indices into `candidates`.

    Example:
        ```python
        def best_two(candidates, context):
            ranked = sorted(range(len(candidates)), key=lambda index: candidates[index].reward)
            return Choice(ranked[-1], ranked[-2])
        ```
    """

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext, /) -> Choice | tuple[int, int]: ...


class PairSampler(Protocol):
    """A plugin that decides which models a prompt's completions are sampled from in online training.

    Args:
        context: The prompt and the round. Draw random numbers only from `context.rng`.

    Returns:
        One `Source` for each completion to sample. There must be two. More are allowed if the sampler has a `pick`
            method (a `PairPicker`), or if the run uses `GroupCallback`.

    Example:
        ```python
        def sometimes_against_the_reference(context):
            policy = Source(1, 0)
            reference = Source(0, 1)
            return [policy, reference if context.rng.random() < 0.5 else policy]
        ```
    """

    def __call__(self, context: SamplingContext, /) -> Sequence[Source]: ...


class Judge(Protocol):
    """A plugin that rewards completions. It has the same signature as a reward function in TRL.

    A judge may be async. If it is a context manager, sync or async, it is entered while a round is sampled and exited
    before training continues. Its rewards are reused in another run only if it has a `cache_key()` method.

    Args:
        prompts: The prompt of each completion.
        completions: The completions to reward, with any reasoning.
        **columns: `completion_ids`, `completion_answers` (the completions without their reasoning), `trainer_state`,
            `log_metric`, `log_extra` and the dataset's other columns. Arguments are matched by name, and the judge
            receives only those that its signature accepts.

    Returns:
        One reward for each completion, where higher is better. `None` or NaN means that it could not be judged.

    Example:
        ```python
        def brevity(prompts, completions, completion_ids, **columns):
            return [-len(ids) for ids in completion_ids]
        ```
    """

    def __call__(self, prompts: list[Text], completions: list[Text], **columns: Any) -> Sequence[float | None]: ...


class Loss(Protocol):
    """A plugin that computes the loss of one group: K ≥ 2 responses to a prompt, in no particular order.

    The loss of a batch is the mean over its groups.

    Args:
        implicit_rewards: β · log(policy / reference) of each response, with shape (K,). It carries the gradient.
        rewards: The score of each response, with shape (K,). All may be tied. If the data has only preferences, these
            are ranks, from 0 for the worst response.

    Returns:
        The loss, as a scalar tensor.

    Example:
        ```python
        def pick_the_best(implicit_rewards, rewards):
            return -implicit_rewards.log_softmax(0)[rewards == rewards.max()].mean()
        ```
    """

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Pair:
    """A preference between two responses, as a `Reader` yields it.

    Args:
        prompt: The prompt, as a string or a list of messages.
        chosen: The preferred response.
        rejected: The other response.
        score_chosen: The score of the chosen response, if there is one. Higher is better.
        score_rejected: The score of the rejected response, if there is one.
        record: The record that the pair was read from, so that the user can keep its other columns.

    Example:
        ```python
        Pair("Greet me.", chosen="Hello.", rejected="Go away.")
        ```
    """

    prompt: Text
    chosen: Text
    rejected: Text
    score_chosen: float | None = None
    score_rejected: float | None = None
    record: Row = field(default_factory=dict)


@dataclass(frozen=True)
class Ranking:
    """A prompt's scored responses before they are made into pairs, as a `Reader` yields them.

    Args:
        prompt: The prompt, as a string or a list of messages.
        responses: A tuple (response, score) for each response. Higher is better.
        record: The record that the ranking was read from, so that the user can keep its other columns.
        places: The location of each response, from `context.place()`, if the responses come from several records.

    Example:
        ```python
        Ranking("Greet me.", [("Hello.", 9), ("Hi.", 7), ("Go away.", 1)])
        ```
    """

    prompt: Text
    responses: Sequence[tuple[Text, float]]
    record: Row = field(default_factory=dict)
    places: Sequence[str] = ()


@dataclass(frozen=True)
class ReadingContext:
    """The functions with which a `Reader` reports on its input.

    Args:
        drop: `drop(reason)` counts one item as left out, as in `drop("deleted messages")`. The user sees the total for
            each reason.
        place: `place()` returns the location of the current record, such as `data.csv, line 3`.

    Example:
        ```python
        def read_edits(records, context):
            for record in records:
                if record["edited"] == record["draft"]:
                    context.drop("unedited drafts")
                else:
                    yield Pair(record["task"], chosen=record["edited"], rejected=record["draft"])
        ```
    """

    drop: Callable[[str], None]
    place: Callable[[], str] = str


class Reader(Protocol):
    """A plugin that reads one layout of preference data.

    Args:
        records: The parsed records, with their top-level keys in lower case. They can be iterated only once.
        context: Functions to count dropped items and to locate the current record.

    Returns:
        An iterable of `Pair` or `Ranking` objects.

    Example:
        ```python
        class Edits:
            def matches(self, record):
                return {"task", "draft", "edited"} <= record.keys()

            def __call__(self, records, context):
                for record in records:
                    yield Pair(record["task"], chosen=record["edited"], rejected=record["draft"])
        ```
    """

    def matches(self, record: Row, /) -> bool:
        """Return whether data whose first record is `record` has this reader's layout."""

    def __call__(self, records: Iterable[Row], context: ReadingContext, /) -> Iterable[Pair | Ranking]: ...


class Example(NamedTuple):
    """A pair or a ranking as a `Filter` receives it, in the same form for every data layout.

    Args:
        number: A number that identifies the example within its data source.
        prompt: The prompt, as a string or a list of messages.
        responses: The responses, best first. In a pair, the chosen response is first.
        scores: The score of each response, or `None` for a pair without scores.
        is_pair: Whether the example is a pair rather than a ranking.
        places: The location of each response in the data source.
        prompt_key: A 64-bit hash of the prompt and its tools.
        response_keys: A hash of each response.
        record: The record that the example was read from.

    Example:
        ```python
        def only_scored(example):
            return "pairs without scores" if example.scores is None else None
        ```
    """

    number: int
    prompt: Text
    responses: Sequence[Text]
    scores: Sequence[float] | None
    is_pair: bool
    places: Sequence[str]
    prompt_key: int
    response_keys: Sequence[int]
    record: Row


class Filter(Protocol):
    """A plugin that drops examples, or some of their responses, while data is loaded.

    It is called on each example in turn. A pair that loses a response is dropped entirely.

    Args:
        example: The pair or ranking to check.

    Returns:
        `None` to keep the example, a reason to drop it, or a dict from the index of each response to drop to its
            reason. Write a reason in the plural, such as `"short prompts"`, because the user reads it after a count.

    Example:
        ```python
        def no_short_prompts(example):
            return "short prompts" if len(str(example.prompt)) < 10 else None
        ```
    """

    def __call__(self, example: Example, /) -> Verdict: ...
