"""One plugin of each kind. Install it with `pip install ./integration_examples/example_plugin`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import curri_plugins
from curri_plugins import (
    Candidate,
    Example,
    GenerationContext,
    GenerationRequest,
    Pair,
    ReadingContext,
    ReferenceContext,
    Registry,
    RowResult,
    Sample,
    SamplingContext,
    ScoringContext,
    SelectionContext,
    Source,
)

if TYPE_CHECKING:
    from torch import Tensor

Row = dict[str, Any]


@curri_plugins.hookimpl
def curri_register(registry: Registry) -> None:
    registry.add_prompt_scorer("surprise", Surprise)
    registry.add_pair_scorer("likelihood_gap", lambda: likelihood_gap)
    registry.add_ordering("snake", lambda: snake)
    registry.add_selector("highest_loss", HighestLoss)
    registry.add_reference_policy("doubling", Doubling)
    registry.add_pair_sampler("bold", Bold)
    registry.add_pair_picker("most_wrong", MostWrong)
    registry.add_generator("retrying", lambda: retrying)
    registry.add_judge("variety", lambda: variety)
    registry.add_loss("best_of", lambda: best_of)
    registry.add_filter("shouting", lambda: shouting)
    registry.add_reader("duel", Duel)


@dataclass
class Surprise:
    """A prompt is hard if the model is unsure of its own answers."""

    samples: int = 4
    max_new_tokens: int = 16
    version = 1

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        groups = context.generate(rows, samples=self.samples, max_new_tokens=self.max_new_tokens)
        return [-fmean(fmean(sample.log_probs) for sample in group) for group in groups]


def likelihood_gap(rows: Sequence[Row], context: ScoringContext) -> list[float]:
    """A pair is easy if the model already prefers the chosen response, token for token."""
    chosen, rejected = (context.log_probs(rows, [row[side] for row in rows]) for side in ("chosen", "rejected"))
    return [fmean(better) - fmean(worse) for better, worse in zip(chosen, rejected, strict=True)]


def snake(cells: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Up one column of the grid and down the next, so that each stage is a neighbour of the last."""
    return sorted(cells, key=lambda cell: (cell[0], cell[1] if cell[0] % 2 else -cell[1]))


class HighestLoss:
    """Every row once, and from then on those whose loss was highest. Its state is kept in each checkpoint."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}

    def __call__(self, context: SelectionContext) -> list[int]:
        shuffled = context.rng.permutation(context.traversal.rows).tolist()
        ranked = sorted(shuffled, key=lambda row: -self.losses.get(row, math.inf))
        return [ranked[index % len(ranked)] for index in range(context.size)]

    def report(self, results: Sequence[RowResult]) -> None:
        self.losses.update((result.row, result.loss or 0.0) for result in results)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self.losses.items())}  # JSON would turn the keys into text.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = dict(state["losses"])


@dataclass
class Doubling:
    """Moves the reference after steps 2, 4, 8 and so on. Its state is kept in each checkpoint."""

    next_step: int = 2

    def __call__(self, context: ReferenceContext) -> bool:
        is_due = context.step >= self.next_step
        self.next_step *= 2 if is_due else 1
        return is_due

    def state_dict(self) -> dict[str, int]:
        return {"next_step": self.next_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next_step = state["next_step"]


@dataclass
class Bold:
    """The policy against a step further in the direction that training has taken."""

    step: float = 1.0

    def __call__(self, context: SamplingContext) -> tuple[Source, Source]:
        return Source(policy=1, reference=0), Source(policy=1 + self.step, reference=-self.step)


class MostWrong:
    """The two responses whose implicit rewards are furthest above and below their true ones."""

    needs_implicit_rewards = True

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext) -> tuple[int, int]:
        errors = [candidate.implicit_reward - context.reward_scale * candidate.reward for candidate in candidates]
        lowest, *_, highest = sorted(range(len(errors)), key=errors.__getitem__)
        return lowest, highest


def retrying(requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
    """The built-in engine, with a second try for each response that came out empty."""
    samples = context.sample_locally(requests)
    empty = [
        replace(request, seed=request.seed + 1) for request, s in zip(requests, samples, strict=True) if not s.text
    ]
    second_tries = iter(context.sample_locally(empty))
    return [sample if sample.text else next(second_tries) for sample in samples]


def variety(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The number of different words."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [len(set(text.split())) for text in texts]


def best_of(implicit_rewards: "Tensor", rewards: "Tensor") -> "Tensor":
    """The negative log-probability that a softmax over the group picks one of its best responses."""
    return implicit_rewards.logsumexp(0) - implicit_rewards[rewards == rewards.max()].logsumexp(0)


def shouting(example: Example) -> dict[int, str]:
    """Drops each response that is all in capitals."""
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in example.responses]
    return {index: "responses in capitals" for index, text in enumerate(texts) if text.isupper()}


class Duel:
    """Rows such as {"task": "...", "left": "...", "right": "...", "winner": "left"}."""

    def matches(self, record: Row) -> bool:
        return {"task", "left", "right", "winner"} <= record.keys()

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            if record["winner"] in ("left", "right"):
                loser = "right" if record["winner"] == "left" else "left"
                yield Pair(record["task"], record[record["winner"]], record[loser])
            else:
                context.drop("draws")
