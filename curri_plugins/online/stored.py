"""A round's pairs, picked from responses that are stored with their scores."""

import functools
import math
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from curri_plugins import ranks
from curri_plugins.online.pairs import SampledPair
from curri_plugins.online.picking import PROMPTS_PER_CHUNK, Drawing, PairSettings, Prompt, Round


@dataclass(frozen=True)
class OfflineSettings(PairSettings):
    def open(self, round: Round, prompts: Sequence[Prompt]) -> Drawing:
        return functools.partial(self._draw, round)

    def _draw(self, round: Round, prompts: Sequence[Prompt]) -> Generator[list[SampledPair], None, None]:
        runs_models = bool(prompts and self.sampler.trait("needs_implicit_rewards"))
        with round.models.phase() if runs_models else nullcontext():
            differ = runs_models and round.models.differ(prompts[0].ids[-32:])

            def work(share: Sequence[Prompt]) -> list[SampledPair]:
                responses = [(prompt, response.token_ids) for prompt in share for response in prompt.stored]
                unmoved = [0.0 if runs_models else math.nan] * len(responses)
                implicit = iter(round.implicit_rewards(responses) if differ else unmoved)
                return [
                    self.make_pair(round, prompt, prompt.stored, [next(implicit) for _ in prompt.stored], differ)
                    for prompt in share
                ]

            for _, pairs in (round.models if runs_models else ranks).in_chunks(work, prompts, PROMPTS_PER_CHUNK):
                yield pairs
