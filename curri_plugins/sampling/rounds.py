"""A round of pairs or groups: its settings, how pairs are picked from offline data, and the file that stores it."""

import functools
import math
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from curri_plugins import migrations
from curri_plugins.base import files, ranks
from curri_plugins.base.seeds import stream
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Candidate, Choice, SamplingContext, Source
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.groups import Group, Response, label
from curri_plugins.sampling.prompts import Prompt
from curri_plugins.sampling.scale import RewardScale

# The number of prompts that each process handles between two writes to the round's file.
PROMPTS_PER_CHUNK = 128


@dataclass(frozen=True)
class Round:
    """The models and settings of one round, or of one step in a run that samples at every step."""

    models: Models
    seed: int
    number: int
    beta: float
    scale: RewardScale
    judge_log: JudgeLog
    keeps_groups: bool = False
    """Whether all of a prompt's responses are trained on, rather than a pair of them."""

    def name(self, purpose: str | int, prompt: Prompt) -> tuple[Any, ...]:
        """Return the name of a prompt's random stream for `purpose`, which does not depend on the other prompts."""
        name = (self.seed, "online", self.number, prompt.number, purpose)
        return (*name, prompt.repeat) if prompt.repeat else name

    def implicit_rewards(self, responses: Sequence[tuple[Prompt, Sequence[int]]]) -> list[float]:
        """Return β · log(policy / reference) of each response, truncated as it will be for the loss."""
        keys = [(prompt.ids, tuple(ids[: prompt.token_budget])) for prompt, ids in responses]
        distinct = list(dict.fromkeys(keys))
        ratios = self.models.log_ratios([prompt for prompt, _ in distinct], [ids for _, ids in distinct])
        found = dict(zip(distinct, ratios, strict=True))
        return [self.beta * found[key] for key in keys]


class Rollout(Protocol):
    """Produces the groups of a round's prompts."""

    def __call__(self, prompts: Sequence[Prompt], /) -> Generator[list[Group], None, None]:
        """Yield the groups in order, chunk by chunk. Every process makes the same call, and gets the same groups."""


@dataclass(frozen=True)
class SamplingConfig:
    """Base class of the settings that say how a round gets its groups."""

    sampler: Plugin
    """A pair sampler, or a pair picker for offline data."""
    labels: str
    reward_scale: float | str

    @property
    def plugins(self) -> list[Plugin]:
        return [value for value in vars(self).values() if isinstance(value, Plugin)]

    @property
    def uses_reference(self) -> bool:
        traits = self.sampler.traits
        if traits.needs_implicit_rewards:
            return True
        if traits.needs_reference is not None:
            return traits.needs_reference
        return self.sampler.kind == "pair_sampler"

    @property
    def weighs_loss(self) -> bool:
        return self.sampler.traits.weigh_loss

    @property
    def changes_loss(self) -> bool:
        """Whether the pairs have soft labels or weights. If not, they use TRL's own loss."""
        return self.labels == "soft" or self.weighs_loss

    def describe(self) -> dict[str, Any]:
        return {name: value.describe() if isinstance(value, Plugin) else value for name, value in vars(self).items()}

    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        """Start a round with all of its `prompts`. The rollout may then be called with only the unfinished ones."""
        raise NotImplementedError

    def context(self, round: Round, purpose: str, prompt: Prompt) -> SamplingContext:
        rng = stream(*round.name(purpose, prompt))
        return SamplingContext(prompt.row, round.number, rng, round.scale.value, round.scale.margin)

    def pair_up(self, round: Round, prompts: Sequence[Prompt], groups: Sequence[Group]) -> list[Group]:
        """Reduce each group to a labelled pair, unless the round keeps whole groups.

        Call this after the whole round is judged, because the labels may need the spread of all its rewards.
        """
        if round.keeps_groups or all(group.is_pair for group in groups):
            return list(groups)
        both = zip(prompts, groups, strict=True)
        return [group if group.is_pair else self.make_pair(round, prompt, group) for prompt, group in both]

    def make_pair(self, round: Round, prompt: Prompt, group: Group) -> Group:
        """Pick the pair to train on from `group`, and label it."""
        responses = group.responses
        implicit = group.implicit_rewards or [math.nan] * len(group.responses)
        indices = [index for index, response in enumerate(responses) if response.reward is not None]
        choice = Choice(0, 1)
        if len(indices) < 2:  # The pair will have no label.
            indices += [index for index in range(len(responses)) if index not in indices]
        elif self.sampler.kind == "pair_picker" or self.sampler.traits.pick:
            candidates = [as_candidate(responses[index], implicit[index]) for index in indices]
            choice = calls.pick(self.sampler, candidates, self.context(round, "pick", prompt))
        first = responses[indices[choice.first]]
        second = responses[indices[choice.second]]
        rng = stream(*round.name("label", prompt))
        chosen, rejected, probability = label(first, second, self.labels, round.scale.value, rng)
        pair = replace(group, responses=(chosen, rejected), is_pair=True, label=probability, weight=choice.weight)
        had_more_samples = len(responses) > 2 and self.sampler.kind == "pair_sampler"
        return replace(pair, implicit_rewards=(), candidate_rewards=group.rewards if had_more_samples else ())


def as_candidate(response: Response, implicit_reward: float) -> Candidate:
    reward = math.nan if response.reward is None else response.reward
    return Candidate(response.text, reward, implicit_reward, Source(*response.source) if response.source else None)


@dataclass(frozen=True)
class OfflineConfig(SamplingConfig):
    """The settings of a round that picks its pairs from the responses in offline data."""

    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        return functools.partial(self._pick, round)

    def _pick(self, round: Round, prompts: Sequence[Prompt]) -> Generator[list[Group], None, None]:
        runs_models = bool(prompts and self.sampler.traits.needs_implicit_rewards)
        with round.models.phase() if runs_models else nullcontext():
            models_differ = runs_models and round.models.differ(prompts[0].ids[-32:])

            def work(share: Sequence[Prompt]) -> list[Group]:
                share = list(share)
                responses = [(prompt, response.token_ids) for prompt in share for response in prompt.stored]
                defaults = [0.0 if runs_models else math.nan] * len(responses)
                implicit = iter(round.implicit_rewards(responses) if models_differ else defaults)
                pairs = []
                for prompt in share:
                    group = Group(prompt.number, prompt.row["prompt"], prompt.ids, prompt.stored, models_differ)
                    group = replace(group, implicit_rewards=[next(implicit) for _ in prompt.stored])
                    pairs.append(self.make_pair(round, prompt, group))
                return pairs

            in_chunks = round.models.in_chunks if runs_models else ranks.in_chunks
            for _, pairs in in_chunks(work, prompts, PROMPTS_PER_CHUNK):
                yield pairs


class RoundFile:
    """The file with a round's groups. Chunks are appended to a partial file, so that a stopped round can resume."""

    def __init__(self, folder: Path, round: int) -> None:
        self.path = folder / f"round-{round:04d}.jsonl"
        self.partial = self.path.with_suffix(".partial.jsonl")

    def may_have_older_key(self) -> bool:
        return any(migrations.is_keyed_by_all_weights(path) for path in (self.partial, self.path) if path.exists())

    def salvage(self, keys: Sequence[str], also_finished: bool) -> list[Group]:
        """Return the groups that an earlier attempt saved with the same weights, prompts and settings."""
        paths = [self.partial, self.path] if also_finished else [self.partial]
        for path in paths:
            records = files.read_lines(path) if path.exists() else []
            # Keep only whole chunks. The remaining prompts then form the same batches as in an uninterrupted run,
            # and so get the same rounding errors.
            while records and not records[-1]["ends_chunk"]:
                records.pop()
            if records and records[0]["key"] in keys:
                return [Group.from_record(record) for record in records]
        return []

    def begin(self, key: str, salvaged: Sequence[Group]) -> None:
        files.write_lines(self.partial, _records(key, salvaged))

    def add(self, key: str, chunk: Sequence[Group]) -> None:
        files.append_lines(self.partial, _records(key, chunk))

    def finish(self, key: str, groups: Sequence[Group]) -> None:
        files.write_lines(self.path, _records(key, groups))
        self.partial.unlink()


def read_groups(path: Path) -> list[Group]:
    return [Group.from_record(record) for record in files.iter_lines(path)]


def _records(key: str, chunk: Sequence[Group]) -> list[files.Record]:
    return [{**group.to_record(), "key": key, "ends_chunk": group is chunk[-1]} for group in chunk]
