"""From prompts to judged pairs."""

import dataclasses
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.generation.draw import Decoding
from curri_plugins.generation.models import Models
from curri_plugins.generation.randomness import global_generators_seeded
from curri_plugins.generation.rows import Request, Response
from curri_plugins.generation.text import as_messages
from curri_plugins.online.pairs import Judged, SampledPair, label
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Row, SamplingContext, Source
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.seeds import derive_seed, stream

_PROMPTS_PER_CHUNK = 128  # For each rank, between two writes to the round's file.


@dataclass(frozen=True)
class OnlineSettings:
    sampler: Plugin
    judge: Plugin
    labels: str
    reward_scale: float
    max_new_tokens: int
    decoding: Decoding
    missing_eos_penalty: float | None

    def describe(self) -> dict[str, Any]:
        plugins = {"sampler": self.sampler.describe(), "judge": self.judge.describe()}
        return {**vars(self), **plugins, "decoding": dataclasses.asdict(self.decoding)}


@dataclass(frozen=True)
class Prompt:
    number: int
    """Its row in the data set."""
    row: Row
    ids: tuple[int, ...]
    room: int
    """How many tokens a response may have."""


@dataclass(frozen=True)
class PairSampling:
    """One round's sampling. Every rank makes the same calls, and gets the same pairs."""

    settings: OnlineSettings
    models: Models
    seed: int
    round: int

    def name_sources(self, prompts: Sequence[Prompt]) -> dict[int, tuple[Source, Source]]:
        return {
            prompt.number: calls.name_sources(
                self.settings.sampler, SamplingContext(prompt.row, self.round, stream(*self._name("sources", prompt)))
            )
            for prompt in prompts
        }

    def sample(
        self, prompts: Sequence[Prompt], sources: dict[int, tuple[Source, Source]]
    ) -> Generator[list[SampledPair], None, None]:
        """Yield the pairs chunk by chunk, in the order of `prompts`."""
        if not prompts:
            return
        with self.models.phase(), self.settings.judge.entered():
            uses_reference = any(source.reference for pair in sources.values() for source in pair)
            if uses_reference and self.models.reference is None:
                raise CurriError(f"The {self.settings.sampler} needs the reference, but there is none at hand.")
            differ = uses_reference and self.models.differ(prompts[0].ids[-32:])

            def work(share: Sequence[Prompt]) -> list[SampledPair]:
                return self._sample(share, [sources[prompt.number] for prompt in share], differ)

            for _, pairs in self.models.in_chunks(work, prompts, _PROMPTS_PER_CHUNK):
                yield pairs

    def _sample(
        self, prompts: Sequence[Prompt], sources: list[tuple[Source, Source]], differ: bool
    ) -> list[SampledPair]:
        requests = [
            # Two models that are equal mix to either one, so the second forward pass is skipped.
            Request(
                prompt.ids, derive_seed(*self._name(side, prompt)), prompt.room, source if differ else _alone(source)
            )
            for prompt, pair in zip(prompts, sources, strict=True)
            for side, source in enumerate(pair)
        ]
        responses = self.models.engine.sample(requests, self.settings.decoding)
        owners = [prompt for prompt in prompts for _ in range(2)]
        judged = self._judge(owners, responses, [source for pair in sources for source in pair])
        pairs = []
        for prompt, pair, first, second in zip(prompts, sources, judged[::2], judged[1::2], strict=True):
            rng = stream(*self._name("label", prompt))
            labelled = label(first, second, self.settings.labels, self.settings.reward_scale, rng)
            mixed = differ and any(source.policy for source in pair) and any(source.reference for source in pair)
            pairs.append(SampledPair(prompt.number, prompt.row["prompt"], list(prompt.ids), *labelled, mixed))
        return pairs

    def _judge(self, prompts: list[Prompt], responses: list[Response], sources: list[Source]) -> list[Judged]:
        texts = [self.models.codec.decode(response.token_ids) for response in responses]
        completions = [
            text if isinstance(prompt.row["prompt"], str) else as_messages(text, "assistant")
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        names = prompts[0].row.keys() - {"prompt"}
        columns = {name: [prompt.row[name] for prompt in prompts] for name in sorted(names)}
        columns["completion_ids"] = [list(response.token_ids) for response in responses]
        with global_generators_seeded(derive_seed(*self._name("judge", prompts[0]))):
            rewards = calls.judge(
                self.settings.judge, [prompt.row["prompt"] for prompt in prompts], completions, columns
            )
        judged = []
        for text, response, source, reward in zip(texts, responses, sources, rewards, strict=True):
            if reward is not None and not response.ended:
                reward -= self.settings.missing_eos_penalty or 0
            judged.append(Judged(text, response.token_ids, list(source), not response.ended, reward))
        return judged

    def _name(self, purpose: str | int, prompt: Prompt) -> tuple[Any, ...]:
        return self.seed, "online", self.round, prompt.number, purpose


def _alone(source: Source) -> Source:
    """The same distribution from the policy alone, where the reference equals it."""
    return Source(sum(source), 0.0) if sum(source) else source
