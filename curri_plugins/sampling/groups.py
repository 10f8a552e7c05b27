"""The unit of training: a prompt with its judged responses. A pair is a group of two with a label."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from curri_plugins.base.files import Record
from curri_plugins.base.text import Text

SIDES = ("chosen", "rejected")

# Keys in a group's record.
_SAMPLE_SIZE_KEY = "effective_sample_size"
_REWARDS_BY_JUDGE_KEY = "rewards_by_judge"

# Takes a group's rewards and its number of replayed responses, and returns the indices of the responses to train on.
Choose = Callable[[Sequence[float], int], Sequence[int]]


@dataclass(frozen=True, slots=True)
class Response:
    """One response to a prompt, with its reward."""

    text: str
    token_ids: Sequence[int]
    reward: float | None = None
    """The reward, or None if the judge gave none."""
    source: Sequence[float] = ()
    """The weights of the `Source` that it was sampled from. Empty for offline data."""
    truncated: bool = False
    extra: Mapping[str, Any] | None = None
    """The values that the judge passed to `log_extra`."""

    def __post_init__(self) -> None:
        # A round's responses stay in memory, and a list of ints would take nine times as much as an array.
        object.__setattr__(self, "token_ids", array("i", self.token_ids))

    def to_record(self) -> Record:
        tokens = {"token_ids": list(self.token_ids), "source": list(self.source)}
        record = {"text": self.text, **tokens, "truncated": self.truncated, "reward": self.reward}
        return record | {"extra": self.extra} if self.extra else record


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt with its responses. A labelled pair is a group of two."""

    row: int
    """The prompt's index in the trainer's dataset."""
    prompt: Text
    prompt_ids: Sequence[int]
    responses: Sequence[Response]
    mixed: bool = False
    """Whether sampling or picking used both the policy and a reference model that differed from it."""
    is_pair: bool = False
    """Whether this is a pair. If so, the chosen response is first, and the loss uses `label` instead of rewards."""
    label: float | None = None
    """The probability that the chosen response is the better. None if a reward is missing."""
    weight: float = 1.0
    """The factor on the group's loss."""
    has_scores: bool = True
    """Whether the rewards are scores. If not, they are ranks, and only their order has a meaning."""
    replayed: int = 0
    """The number of responses, at the end of `responses`, that were judged in earlier rounds."""
    effective_sample_size: float | None = None
    """The effective sample size of the proposals, if the responses were drawn by importance resampling."""
    implicit_rewards: Sequence[float] = ()
    """The responses' implicit rewards at sampling time, for a picker that needs them."""
    candidate_rewards: Sequence[float] = ()
    """The rewards of all sampled responses, if a pair was picked from more than two."""
    rewards_by_judge: Mapping[str, Sequence[float]] | None = None
    """Each judge's own rewards for the sampled responses, or None if those equal `rewards`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt_ids", array("i", self.prompt_ids))

    @property
    def scored(self) -> list[Response]:
        return [response for response in self.responses if response.reward is not None]

    @property
    def rewards(self) -> list[float]:
        return [response.reward for response in self.responses if response.reward is not None]

    @property
    def is_scored(self) -> bool:
        """Whether at least two responses have a reward, which training requires."""
        return len(self.rewards) > 1

    @property
    def extremes(self) -> tuple[Response, Response]:
        """The chosen and the rejected response of a pair, or the best and the worst response of a larger group."""
        ranked = self.responses if self.is_pair else sorted(self.responses, key=_best_first)
        return ranked[0], ranked[-1]

    def to_record(self) -> Record:
        record: Record = {
            "row": self.row,
            "prompt": self.prompt,
            "prompt_ids": list(self.prompt_ids),
            "mixed": self.mixed,
        }
        if self.effective_sample_size:
            record[_SAMPLE_SIZE_KEY] = self.effective_sample_size
        if self.rewards_by_judge:
            record[_REWARDS_BY_JUDGE_KEY] = self.rewards_by_judge
        responses = [response.to_record() for response in self.responses]
        if not self.is_pair:
            record["responses"] = responses
            if self.implicit_rewards:
                record["implicit_rewards"] = self.implicit_rewards
            return record
        if self.candidate_rewards:
            record["candidate_rewards"] = self.candidate_rewards
        return record | dict(zip(SIDES, responses, strict=True)) | {"label": self.label, "weight": self.weight}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        is_pair = "responses" not in record
        responses = [record[side] for side in SIDES] if is_pair else record["responses"]
        values = {name: record[name] for name in ("row", "prompt", "prompt_ids", "mixed")}
        optional = (_SAMPLE_SIZE_KEY, _REWARDS_BY_JUDGE_KEY, "implicit_rewards", "candidate_rewards")
        values |= {name: record[name] for name in optional if name in record}
        if is_pair:
            values |= {"label": record["label"], "weight": record["weight"]}
        return cls(**values, responses=[Response(**response) for response in responses], is_pair=is_pair)


def choose_all(rewards: Sequence[float], replayed: int) -> Sequence[int]:
    return range(len(rewards))


class Groups(Protocol):
    """Groups by index. `get` chooses the responses first, so that the others need not be tokenized."""

    def __len__(self) -> int: ...

    def get(self, index: int, choose: Choose = choose_all) -> Group: ...


@dataclass(frozen=True)
class JudgedGroups:
    """Groups that are already in memory."""

    groups: Sequence[Group]

    def __len__(self) -> int:
        return len(self.groups)

    def get(self, index: int, choose: Choose = choose_all) -> Group:
        group = self.groups[index]
        if group.is_pair:
            return group
        scored = group.scored
        responses = [scored[chosen] for chosen in choose(group.rewards, group.replayed)]
        return Group(group.row, group.prompt, group.prompt_ids, responses)


def draw_responses(rewards: Sequence[float], replayed: int, size: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of `size` random responses, which are not all tied unless the whole group is.

    At least half are new responses, if there are that many. Otherwise a large replay buffer would crowd them out.
    """
    count = len(rewards)
    if count <= size:
        return list(range(count))
    drawn = rng.permutation(count - replayed)[: size // 2].tolist()
    others = [index for index in rng.permutation(count).tolist() if index not in drawn]
    drawn += others[: size - len(drawn)]
    if len({rewards[index] for index in drawn}) == 1:
        drawn[-1] = next((index for index in others if rewards[index] != rewards[drawn[0]]), drawn[-1])
    return sorted(drawn)


def sigmoid(value: float) -> float:
    return 0.5 * (1 + math.tanh(value / 2))


def label(
    first: Response, second: Response, labels: str, reward_scale: float, rng: np.random.Generator
) -> tuple[Response, Response, float | None]:
    """Return the chosen response, the rejected response, and the probability that the chosen one is better.

    With soft labels that probability is σ(reward_scale · reward gap), and otherwise 1. It is None if a reward is
    missing.
    """
    if first.reward is None or second.reward is None:
        return first, second, None
    gap = first.reward - second.reward
    first_win_probability = sigmoid(reward_scale * gap)
    # With hard labels a tie is broken at random, because always choosing the first response would favour its source.
    is_random = labels == "sampled" or (labels == "hard" and gap == 0)
    first_wins = rng.random() < first_win_probability if is_random else gap >= 0
    chosen, rejected = (first, second) if first_wins else (second, first)
    probability = max(first_win_probability, 1 - first_win_probability) if labels == "soft" else 1.0
    return chosen, rejected, probability


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    """Return the statistics of a round's groups, for the logs."""
    responses = [response for group in groups for response in group.responses]
    rewards = [reward for group in groups for reward in group.rewards]
    sizes = [group.effective_sample_size for group in groups if group.effective_sample_size]
    resampling = {_SAMPLE_SIZE_KEY: float(np.mean(sizes))} if sizes else {}
    return resampling | {
        "pairs" if groups[0].is_pair else "groups": len(groups),
        "unscored": sum(not group.is_scored for group in groups),
        "identical": sum(len({tuple(each.token_ids) for each in group.responses}) == 1 for group in groups),
        "ties": sum(group.is_scored and len(set(group.rewards)) == 1 for group in groups),
        "empty_responses": sum(not response.text for response in responses),
        "reward": float(np.mean(rewards)) if rewards else None,
        "mixed_share": float(np.mean([group.mixed for group in groups])),
        "truncated_share": float(np.mean([response.truncated for response in responses])),
    }


def _best_first(response: Response) -> float:
    return math.inf if response.reward is None else -response.reward
