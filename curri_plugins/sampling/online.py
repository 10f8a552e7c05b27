"""Turns prompts into judged groups: name the sources, sample, resample if needed, and judge."""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from scipy.special import softmax
from torch import Tensor

from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.base.text import as_completion
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models, backend_of
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationRequest, Sample, Source
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling import generators
from curri_plugins.sampling.groups import Group, Response
from curri_plugins.sampling.prompts import Prompt, Prompts, to_sample_for
from curri_plugins.sampling.rounds import PROMPTS_PER_CHUNK, Rollout, Round, SamplingConfig, as_candidate

Sources = Sequence[Source]


@dataclass(frozen=True)
class OnlineConfig(SamplingConfig):
    judge: Plugin
    generator: Plugin
    max_new_tokens: int
    decoding: Decoding
    missing_eos_penalty: float | None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"decoding": dataclasses.asdict(self.decoding)}

    def find_prompts(self, dataset: Dataset, models: Models, max_length: int | None) -> Prompts:
        return to_sample_for(dataset, models, self.max_new_tokens, max_length)

    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        # On every rank and for every prompt, so that a sampler with state has the same one everywhere.
        sources = {
            (prompt.number, prompt.repeat): calls.name_sources(self.sampler, context, round.keeps_groups)
            for prompt in prompts
            for context in [self.context(round, "sources", prompt)]
        }
        return _Sampling(self, round, sources)


@dataclass
class _Sampled:
    """A prompt's responses, on their way to the judge."""

    prompt: Prompt
    responses: list[Response]
    implicit: list[float]
    answers: list[str | None]
    effective_sample_size: float | None
    rewards_by_judge: dict[str, list[float]] | None = None


@dataclass
class _Sampling:
    settings: OnlineConfig
    round: Round
    sources: dict[tuple[int, int], tuple[Source, ...]]
    differ: bool = False

    def __call__(self, prompts: Sequence[Prompt]) -> Generator[list[Group], None, None]:
        if not prompts:
            return
        settings, models = self.settings, self.round.models
        named = {source for sources in self.sources.values() for source in sources}
        generators.check_can_supply(settings.generator, settings.sampler, named)
        uses_reference = any(source.reference for source in named) or settings.sampler.traits.needs_implicit_rewards
        if uses_reference and models.reference is None:
            raise CurriError(f"The {settings.sampler} needs the reference, but there is none at hand.")
        # The judge first, so that the phase counts the memory that it takes.
        with settings.judge.entered(), models.phase(backend_of(settings.generator)):
            may_need_it = uses_reference or (settings.sampler.traits.redraw and models.reference is not None)
            self.differ = bool(may_need_it) and models.differ(prompts[0].ids[-32:])
            for _, groups in models.in_chunks(self._make_groups, prompts, PROMPTS_PER_CHUNK):
                yield groups

    def _make_groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        groups = self._sample([(prompt, self.sources[prompt.number, prompt.repeat]) for prompt in prompts], "")
        if self.settings.sampler.traits.redraw:
            groups = self._redraw(groups)
        self._judge(groups)
        made = []
        for group in groups:
            uses_both = all(any(response.source[model] for response in group.responses) for model in (0, 1))
            mixed = self.differ and uses_both
            implicit = group.implicit if self.settings.sampler.traits.needs_implicit_rewards else ()
            about = group.prompt.number, group.prompt.row["prompt"], group.prompt.ids, group.responses, mixed
            made.append(
                Group(
                    *about,
                    effective_sample_size=group.effective_sample_size,
                    implicit_rewards=implicit,
                    rewards_by_judge=group.rewards_by_judge,
                )
            )
        return made

    def _sample(self, wanted: Sequence[tuple[Prompt, Sources]], attempt: str) -> list[_Sampled]:
        settings = self.settings
        slots = [(prompt, side, source) for prompt, sources in wanted for side, source in enumerate(sources)]
        requests = [
            [
                GenerationRequest(
                    prompt.row,
                    derive_seed(*self.round.name(f"{attempt} {side}" if attempt else side, prompt)),
                    prompt.token_budget or settings.max_new_tokens,
                    source,
                    prompt.ids,
                )
                for side, source in enumerate(sources)
            ]
            for prompt, sources in wanted
        ]
        samples, sizes = self._draw(requests)
        if not settings.sampler.traits.needs_implicit_rewards:
            implicit = [math.nan] * len(samples)
        elif self.differ:
            implicit = self.round.implicit_rewards([(p[0], s.token_ids) for p, s in zip(slots, samples, strict=True)])
        else:
            implicit = [0.0] * len(samples)
        groups: list[_Sampled] = []
        for (prompt, side, source), sample, value in zip(slots, samples, implicit, strict=True):
            if side == 0:
                groups.append(_Sampled(prompt, [], [], [], sizes[len(groups)]))
            groups[-1].responses.append(Response(sample.text, sample.token_ids, None, source, sample.truncated))
            groups[-1].implicit.append(value)
            groups[-1].answers.append(sample.answer)
        return groups

    def _draw(self, requests: Sequence[Sequence[GenerationRequest]]) -> tuple[list[Sample], list[float | None]]:
        """From each prompt's requests to all their samples, and each prompt's effective sample size."""
        settings, models = self.settings, self.round.models

        def draw(some: Sequence[GenerationRequest]) -> list[Sample]:
            return generators.sample(settings.generator, models, some, settings.decoding, self.differ)

        if not (proposals := settings.sampler.traits.proposals):
            return draw([request for own in requests for request in own]), [None] * len(requests)
        if not self.differ:
            requests = [[dataclasses.replace(r, source=generators.alone(r.source)) for r in own] for own in requests]
        samples, sizes = resample(requests, proposals, draw, models, settings.decoding.temperature)
        return [sample for own in samples for sample in own], sizes

    def _redraw(self, groups: list[_Sampled]) -> list[_Sampled]:
        wanted = {}
        for index, group in enumerate(groups):
            candidates = [*map(as_candidate, group.responses, group.implicit)]
            context = self.settings.context(self.round, "redraw", group.prompt)
            if sources := calls.redraw(self.settings.sampler, candidates, context, self.round.keeps_groups):
                wanted[index] = (group.prompt, sources)
        replaced = dict(zip(wanted, self._sample(list(wanted.values()), "redrawn"), strict=True))
        return [replaced.get(index, group) for index, group in enumerate(groups)]

    def _judge(self, groups: list[_Sampled]) -> None:
        rows = [group.prompt.row for group in groups]
        completions = [
            [
                calls.Completion(as_completion(response.text, row["prompt"]), list(response.token_ids), answer)
                for response, answer in zip(group.responses, group.answers, strict=True)
            ]
            for row, group in zip(rows, groups, strict=True)
        ]
        with global_generators_seeded(derive_seed(*self.round.name("judge", groups[0].prompt))):
            verdicts = calls.judge_groups(self.settings.judge, rows, completions, self.round.judge_log.keywords)
        extras = iter(self.round.judge_log.take_extras(sum(map(len, completions))))
        self._keep_rewards_by_judge(groups, verdicts)
        penalty = self.settings.missing_eos_penalty or 0
        for group, rewards in zip(groups, verdicts, strict=True):
            group.responses = [
                dataclasses.replace(
                    response,
                    reward=None if reward is None else reward - penalty * response.truncated,
                    extra=next(extras) or None,
                )
                for response, reward in zip(group.responses, rewards, strict=True)
            ]

    def _keep_rewards_by_judge(self, groups: list[_Sampled], verdicts: list[list[float | None]]) -> None:
        """Keeps each judge's own rewards where the final ones will differ: in a sum of judges, or with a penalty."""
        judge = self.settings.judge
        if judge.traits.latest_parts:
            parts = judge.traits.latest_parts()
        elif self.settings.missing_eos_penalty:
            parts = {judge.name: [reward for rewards in verdicts for reward in rewards]}
        else:
            return
        start = 0
        for group in groups:
            stop = start + len(group.responses)
            group.rewards_by_judge = {
                name: [reward for reward in rewards[start:stop] if reward is not None]
                for name, rewards in parts.items()
            }
            start = stop


Draw = Callable[[Sequence[GenerationRequest]], list[Sample]]


def resample(
    wanted: Sequence[Sequence[GenerationRequest]], proposals: int, draw: Draw, models: Models, temperature: float
) -> tuple[list[list[Sample]], list[float | None]]:
    """Each prompt's samples, and the effective sample size of its proposals: None if it needed none.

    A prompt's mixed sources share the proposals, and no two get the same one, since such a pair would teach nothing.
    """
    mixed = [[request for request in requests if _is_mixed(request)] for requests in wanted]
    asked = [
        [
            dataclasses.replace(own[0], source=POLICY, seed=derive_seed(own[0].seed, number))
            for number in range(proposals if own else 0)
        ]
        for own in mixed
    ]
    proposed = [request for own in asked for request in own]
    drawn = draw([*proposed, *(request for own in wanted for request in own if not _is_mixed(request))])
    sources = sorted({request.source for own in mixed for request in own})
    log_weights = _log_weights(models, proposed, drawn[: len(proposed)], sources, temperature)
    plain, samples, sizes, start = iter(drawn[len(proposed) :]), [], [], 0
    for requests, own in zip(wanted, asked, strict=True):
        left, found, effective = list(range(start, start + len(own))), [], []
        for request in requests:
            if not _is_mixed(request):
                found.append(next(plain))
                continue
            column = log_weights[:, sources.index(request.source)]
            effective.append(1 / np.square(softmax(column[start : start + len(own)])).sum())
            picked = stream(request.seed, "resample").choice(len(left), p=softmax(column[left]))
            found.append(drawn[left.pop(picked)])
        samples.append(found)
        sizes.append(float(np.mean(effective)) if effective else None)
        start += len(own)
    return samples, sizes


def _is_mixed(request: GenerationRequest) -> bool:
    return request.source not in (POLICY, REFERENCE)


def _log_weights(
    models: Models,
    requests: Sequence[GenerationRequest],
    samples: Sequence[Sample],
    sources: Sequence[Source],
    temperature: float,
) -> np.ndarray:
    """log(source / policy) of each sample, at the temperature: (samples, sources)."""

    def log_ratios(tokens: Tensor, policy: Tensor, reference: Tensor) -> Tensor:
        mixes = (source.policy * policy + source.reference * reference for source in sources)
        found = torch.stack([likelihood.log_prob_of(tokens, logits / temperature) for logits in mixes], 1)
        return found - likelihood.log_prob_of(tokens, policy / temperature)[:, None]

    prompts, responses = [request.prompt_ids or () for request in requests], [sample.token_ids for sample in samples]
    found = likelihood.per_token(models.engine.networks, prompts, responses, log_ratios)
    return np.array([np.sum(values, 0) for values in found])
