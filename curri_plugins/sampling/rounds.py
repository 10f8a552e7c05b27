"""What sampled and stored responses have in common: a round, and the pair that is picked from a prompt's responses."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from curri_plugins.base.seeds import stream
from curri_plugins.judges.log import JudgeLog
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Candidate, Choice, SamplingContext, Source
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.groups import Group, Response, label
from curri_plugins.sampling.prompts import Prompt
from curri_plugins.sampling.scale import RewardScale

PROMPTS_PER_CHUNK = 128
"""For each rank, between two writes to the round's file."""


@dataclass(frozen=True)
class Round:
    """One round, or one step where each has its own responses. Its random streams are named by the prompt."""

    models: Models
    seed: int
    number: int
    beta: float
    scale: RewardScale
    judge_log: JudgeLog
    keeps_groups: bool = False
    """Whether all of a prompt's responses are trained on, rather than a pair of them."""

    def name(self, purpose: str | int, prompt: Prompt) -> tuple[Any, ...]:
        return self.seed, "online", self.number, prompt.number, purpose, *([prompt.repeat] if prompt.repeat else [])

    def implicit_rewards(self, responses: Sequence[tuple[Prompt, Sequence[int]]]) -> list[float]:
        """On the tokens that the loss will see."""
        keys = [(prompt.ids, tuple(ids[: prompt.token_budget])) for prompt, ids in responses]
        distinct = list(dict.fromkeys(keys))
        ratios = self.models.log_ratios([prompt for prompt, _ in distinct], [ids for _, ids in distinct])
        found = dict(zip(distinct, ratios, strict=True))
        return [self.beta * found[key] for key in keys]


class Rollout(Protocol):
    def __call__(self, prompts: Sequence[Prompt], /) -> Generator[list[Group], None, None]:
        """Yield the groups chunk by chunk, in order. Every rank makes the same call, and gets the same groups."""


@dataclass(frozen=True)
class SamplingConfig:
    """How a round gets its groups."""

    sampler: Plugin
    """A pair sampler, or for stored responses a pair picker."""
    labels: str
    reward_scale: float | str

    @property
    def plugins(self) -> list[Plugin]:
        return [value for value in vars(self).values() if isinstance(value, Plugin)]

    @property
    def uses_reference(self) -> bool:
        traits, by_default = self.sampler.traits, self.sampler.kind == "pair_sampler"
        return traits.needs_implicit_rewards or (
            by_default if traits.needs_reference is None else traits.needs_reference
        )

    @property
    def weighs_loss(self) -> bool:
        return self.sampler.traits.weigh_loss

    @property
    def changes_loss(self) -> bool:
        """If not, its pairs have TRL's own loss."""
        return self.labels == "soft" or self.weighs_loss

    def describe(self) -> dict[str, Any]:
        return {name: value.describe() if isinstance(value, Plugin) else value for name, value in vars(self).items()}

    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        """`prompts` are all of the round's. The rollout may then be asked for only those that are left."""
        raise NotImplementedError

    def context(self, round: Round, purpose: str, prompt: Prompt) -> SamplingContext:
        rng = stream(*round.name(purpose, prompt))
        return SamplingContext(prompt.row, round.number, rng, round.scale.value, round.scale.margin)

    def pair_up(self, round: Round, prompts: Sequence[Prompt], groups: Sequence[Group]) -> list[Group]:
        """Once a round is judged, since its labels may need the spread of all its rewards."""
        if round.keeps_groups or all(group.is_pair for group in groups):
            return list(groups)
        both = zip(prompts, groups, strict=True)
        return [group if group.is_pair else self.make_pair(round, prompt, group) for prompt, group in both]

    def make_pair(self, round: Round, prompt: Prompt, group: Group) -> Group:
        """The pair to train on, with its label."""
        responses, implicit = group.responses, group.implicit_rewards or [math.nan] * len(group.responses)
        indices = [index for index, response in enumerate(responses) if response.reward is not None]
        choice = Choice(0, 1)
        if len(indices) < 2:  # The pair will have no label.
            indices += [index for index in range(len(responses)) if index not in indices]
        elif self.sampler.kind == "pair_picker" or self.sampler.traits.pick:
            candidates = [as_candidate(responses[index], implicit[index]) for index in indices]
            choice = calls.pick(self.sampler, candidates, self.context(round, "pick", prompt))
        first, second = responses[indices[choice.first]], responses[indices[choice.second]]
        chosen, rejected, p = label(first, second, self.labels, round.scale.value, stream(*round.name("label", prompt)))
        pair = replace(group, responses=(chosen, rejected), is_pair=True, label=p, weight=choice.weight)
        is_of_samples = len(responses) > 2 and self.sampler.kind == "pair_sampler"
        return replace(pair, implicit_rewards=(), candidate_rewards=group.rewards if is_of_samples else ())


def as_candidate(response: Response, implicit_reward: float) -> Candidate:
    reward = math.nan if response.reward is None else response.reward
    return Candidate(response.text, reward, implicit_reward, Source(*response.source) if response.source else None)
