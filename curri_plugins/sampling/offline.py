"""A round's pairs, picked from responses that are stored with their scores."""

import functools
import math
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from curri_plugins.base import ranks
from curri_plugins.sampling.groups import Group
from curri_plugins.sampling.prompts import Prompt
from curri_plugins.sampling.rounds import PROMPTS_PER_CHUNK, Rollout, Round, SamplingConfig


@dataclass(frozen=True)
class OfflineConfig(SamplingConfig):
    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        return functools.partial(self._pick, round)

    def _pick(self, round: Round, prompts: Sequence[Prompt]) -> Generator[list[Group], None, None]:
        runs_models = bool(prompts and self.sampler.traits.needs_implicit_rewards)
        with round.models.phase() if runs_models else nullcontext():
            differ = runs_models and round.models.differ(prompts[0].ids[-32:])

            def work(share: Sequence[Prompt]) -> list[Group]:
                share = list(share)
                responses = [(prompt, response.token_ids) for prompt in share for response in prompt.stored]
                unmoved = [0.0 if runs_models else math.nan] * len(responses)
                implicit = iter(round.implicit_rewards(responses) if differ else unmoved)
                pairs = []
                for prompt in share:
                    group = Group(prompt.number, prompt.row["prompt"], prompt.ids, prompt.stored, differ)
                    group = replace(group, implicit_rewards=[next(implicit) for _ in prompt.stored])
                    pairs.append(self.make_pair(round, prompt, group))
                return pairs

            for _, pairs in (round.models if runs_models else ranks).in_chunks(work, prompts, PROMPTS_PER_CHUNK):
                yield pairs
