"""A prompt with its judged responses, and the buffer that replays the responses of earlier rounds."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from curri_plugins.base import files
from curri_plugins.base.files import Record
from curri_plugins.base.text import Text

SIDES = ("chosen", "rejected")
_EFFECTIVE = "effective_sample_size"
_BY_JUDGE = "rewards_by_judge"


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    token_ids: Sequence[int]
    reward: float | None = None
    """None if the judge gave no verdict."""
    source: Sequence[float] = ()
    """Empty for a stored response."""
    truncated: bool = False
    extra: Mapping[str, Any] | None = None
    """What the judge gave to `log_extra`."""

    def __post_init__(self) -> None:
        # A round's responses stay in memory, where a list takes nine times as much.
        object.__setattr__(self, "token_ids", array("i", self.token_ids))

    def to_record(self) -> Record:
        tokens = {"token_ids": list(self.token_ids), "source": list(self.source)}
        record = {"text": self.text, **tokens, "truncated": self.truncated, "reward": self.reward}
        return record | {"extra": self.extra} if self.extra else record


@dataclass(frozen=True, slots=True)
class Group:
    row: int
    """In the trainer's dataset."""
    prompt: Text
    prompt_ids: Sequence[int]
    responses: Sequence[Response]
    mixed: bool = False
    """Whether it was drawn from, or picked by, two models that really differed."""
    is_pair: bool = False
    """The first response is then the chosen one, and the loss goes by `label`, not by the rewards."""
    label: float | None = None
    """The probability that the chosen response is the better. None if a reward is missing."""
    weight: float = 1.0
    """Of its loss."""
    has_scores: bool = True
    """If not, the rewards are ranks, which only say what was preferred to what."""
    replayed: int = 0
    """How many of the responses, the last ones, were judged in earlier rounds."""
    effective_sample_size: float | None = None
    """Of the proposals that its responses were drawn from, if they were."""
    implicit_rewards: Sequence[float] = ()
    """When it was sampled, for a picker that needs them."""
    candidate_rewards: Sequence[float] = ()
    """Of all the sampled responses, where a pair was picked from more than two."""
    rewards_by_judge: Mapping[str, Sequence[float]] | None = None
    """What each judge gave to the sampled responses. None if that is the same as the rewards."""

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
        """If not, it cannot be trained on."""
        return len(self.rewards) > 1

    @property
    def extremes(self) -> tuple[Response, Response]:
        """The chosen response and the rejected one; or the best and the worst."""
        ranked = self.responses if self.is_pair else sorted(self.responses, key=_best_first)
        return ranked[0], ranked[-1]

    def to_record(self) -> Record:
        record: Record = {
            "row": self.row,
            "prompt": self.prompt,
            "prompt_ids": list(self.prompt_ids),
            "mixed": self.mixed,
        }
        record |= {_EFFECTIVE: self.effective_sample_size} if self.effective_sample_size else {}
        record |= {_BY_JUDGE: self.rewards_by_judge} if self.rewards_by_judge else {}
        responses = [response.to_record() for response in self.responses]
        if not self.is_pair:
            implicit = {"implicit_rewards": self.implicit_rewards} if self.implicit_rewards else {}
            return record | {"responses": responses} | implicit
        record |= {"candidate_rewards": self.candidate_rewards} if self.candidate_rewards else {}
        return record | dict(zip(SIDES, responses, strict=True)) | {"label": self.label, "weight": self.weight}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        is_pair = "responses" not in record
        responses = [record[side] for side in SIDES] if is_pair else record["responses"]
        values = {name: record[name] for name in ("row", "prompt", "prompt_ids", "mixed")}
        optional = (_EFFECTIVE, _BY_JUDGE, "implicit_rewards", "candidate_rewards")
        values |= {name: record[name] for name in optional if name in record}
        values |= {"label": record["label"], "weight": record["weight"]} if is_pair else {}
        return cls(**values, responses=[Response(**response) for response in responses], is_pair=is_pair)


Choose = Callable[[Sequence[float], int], Sequence[int]]
"""From a group's rewards, and how many of them are replayed, to the indices of the responses to train on."""


def choose_all(rewards: Sequence[float], replayed: int) -> Sequence[int]:
    return range(len(rewards))


class Groups(Protocol):
    """Groups by number. The responses are chosen first, so that the others need not be tokenized."""

    def __len__(self) -> int: ...

    def get(self, index: int, choose: Choose = choose_all) -> Group: ...


@dataclass(frozen=True)
class JudgedGroups:
    """Those that are in memory already."""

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


def draw(rewards: Sequence[float], replayed: int, size: int, rng: np.random.Generator) -> list[int]:
    """The indices of `size` responses, at random. They are not all tied unless the whole group is.

    Half are new responses if there are so many, or a large store would crowd out those just judged.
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
    """The chosen response, the rejected one, and the label: p = σ(scale · (reward₁ − reward₂)), or 1."""
    if first.reward is None or second.reward is None:
        return first, second, None
    gap = first.reward - second.reward
    first_wins = sigmoid(reward_scale * gap)
    # A coin settles a tie under hard labels: always taking the first would favour its source.
    is_drawn = labels == "sampled" or (labels == "hard" and gap == 0)
    chosen, rejected = (first, second) if (rng.random() < first_wins if is_drawn else gap >= 0) else (second, first)
    return chosen, rejected, max(first_wins, 1 - first_wins) if labels == "soft" else 1.0


def summarise(groups: Sequence[Group]) -> dict[str, Any]:
    responses = [response for group in groups for response in group.responses]
    rewards = [reward for group in groups for reward in group.rewards]
    sizes = [group.effective_sample_size for group in groups if group.effective_sample_size]
    return ({_EFFECTIVE: float(np.mean(sizes))} if sizes else {}) | {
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


_MAX_SEGMENTS = 32


class ReplayBuffer:
    """Each prompt's latest `size` responses. Every process holds them all.

    On disk they are a log in segments. A segment that a checkpoint links to never changes again, and the log is
    rewritten only when half of it has been evicted.
    """

    def __init__(self, size: int, folder: Path, writes: bool) -> None:
        self.size, self._folder, self._writes = size, folder, writes
        self._responses: dict[int, deque[Response]] = {}
        self._segments = list[Path]()
        self._is_sealed = True
        self._made = self._held = self._logged = 0

    def joined(self, group: Group) -> Group:
        """`group`, with what was judged for its prompt before."""
        earlier = self._responses.get(group.row)
        return replace(group, responses=[*group.scored, *earlier], replayed=len(earlier)) if earlier else group

    def add(self, groups: Iterable[Group]) -> None:
        self._add([(group.row, group.scored) for group in groups])

    def restore(self, segments: Sequence[Path]) -> None:
        for later in self._folder.glob("*.jsonl") if self._writes else ():
            later.unlink()
        for path in segments:
            records = files.read_lines(path)
            self._add([(record["row"], [Response(**each) for each in record["responses"]]) for record in records])

    def seal(self) -> list[Path]:
        """The files that hold it all, in order."""
        self._is_sealed = True
        return list(self._segments)

    def _add(self, entries: Sequence[tuple[int, Sequence[Response]]]) -> None:
        if not entries:
            return
        for row, responses in entries:
            held = self._responses.setdefault(row, deque(maxlen=self.size))
            self._held += min(len(responses), self.size - len(held))
            self._logged += len(responses)
            held.extend(responses)
        if self._logged > 2 * self._held or len(self._segments) >= _MAX_SEGMENTS:
            earlier, self._segments, self._is_sealed, self._logged = self._segments, [], True, self._held
            self._append(self._responses.items())
            for path in earlier if self._writes else ():
                path.unlink()
        else:
            self._append(entries)

    def _append(self, entries: Iterable[tuple[int, Sequence[Response]]]) -> None:
        if self._is_sealed:
            self._made, self._is_sealed = self._made + 1, False
            self._segments.append(self._folder / f"{self._made:08d}.jsonl")
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            records = ({"row": row, "responses": [each.to_record() for each in held]} for row, held in entries)
            files.append_lines(self._segments[-1], records)
