"""Turns prompts into judged groups: chooses the sources, samples, resamples if needed, and calls the judge."""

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
from curri_plugins.sampling.prompts import Prompt, Prompts, prompts_to_sample
from curri_plugins.sampling.rounds import PROMPTS_PER_CHUNK, Rollout, Round, SamplingConfig, as_candidate

_Sources = Sequence[Source]
_Draw = Callable[[Sequence[GenerationRequest]], list[Sample]]


@dataclass(frozen=True)
class OnlineConfig(SamplingConfig):
    """The settings of a round that samples its completions and has a judge reward them."""

    judge: Plugin
    generator: Plugin
    max_new_tokens: int
    decoding: Decoding
    missing_eos_penalty: float | None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"decoding": dataclasses.asdict(self.decoding)}

    def find_prompts(self, dataset: Dataset, models: Models, max_length: int | None) -> Prompts:
        return prompts_to_sample(dataset, models, self.max_new_tokens, max_length)

    def open(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        # Every process calls the sampler for every prompt, so that a stateful sampler has the same state everywhere.
        sources = {}
        for prompt in prompts:
            context = self.context(round, "sources", prompt)
            sources[prompt.number, prompt.repeat] = calls.choose_sources(self.sampler, context, round.keeps_groups)
        return _OnlineRollout(self, round, sources)

    def open_greedy(self, round: Round, prompts: Sequence[Prompt]) -> Rollout:
        """Start a round in which each prompt gets one response from the policy, by greedy decoding."""
        greedy = dataclasses.replace(self, decoding=Decoding(top_k=1))
        return _OnlineRollout(greedy, round, {(prompt.number, prompt.repeat): (POLICY,) for prompt in prompts})


def resample(
    wanted: Sequence[Sequence[GenerationRequest]], proposals: int, draw: _Draw, models: Models, temperature: float
) -> tuple[list[list[Sample]], list[float | None]]:
    """Answer requests for mixed sources by importance resampling from `proposals` completions of the policy.

    A prompt's mixed requests share its proposals. No two get the same one, because such a pair would give no gradient.

    Returns:
        Each prompt's samples, and the effective sample size of its proposals (None if it needed none).
    """
    mixed = [[request for request in requests if _is_mixed(request)] for requests in wanted]
    proposals_by_prompt = [
        [
            dataclasses.replace(requests[0], source=POLICY, seed=derive_seed(requests[0].seed, number))
            for number in range(proposals if requests else 0)
        ]
        for requests in mixed
    ]
    proposed = [request for requests in proposals_by_prompt for request in requests]
    unmixed = [request for requests in wanted for request in requests if not _is_mixed(request)]
    drawn = draw([*proposed, *unmixed])
    sources = sorted({request.source for requests in mixed for request in requests})
    log_weights = _log_weights(models, proposed, drawn[: len(proposed)], sources, temperature)

    unmixed_samples = iter(drawn[len(proposed) :])
    samples = []
    sizes = []
    start = 0
    for requests, prompt_proposals in zip(wanted, proposals_by_prompt, strict=True):
        stop = start + len(prompt_proposals)
        unused = list(range(start, stop))
        prompt_samples = []
        effective_sizes = []
        for request in requests:
            if not _is_mixed(request):
                prompt_samples.append(next(unmixed_samples))
                continue
            column = log_weights[:, sources.index(request.source)]
            effective_sizes.append(1 / np.square(softmax(column[start:stop])).sum())
            picked = stream(request.seed, "resample").choice(len(unused), p=softmax(column[unused]))
            prompt_samples.append(drawn[unused.pop(picked)])
        samples.append(prompt_samples)
        sizes.append(float(np.mean(effective_sizes)) if effective_sizes else None)
        start = stop
    return samples, sizes


@dataclass
class _PendingGroup:
    """A prompt's completions while they are sampled and judged."""

    prompt: Prompt
    responses: list[Response]
    implicit: list[float]
    answers: list[str | None]
    effective_sample_size: float | None
    rewards_by_judge: dict[str, list[float]] | None = None


@dataclass
class _OnlineRollout:
    """The `Rollout` of one online round."""

    settings: OnlineConfig
    round: Round
    sources: dict[tuple[int, int], tuple[Source, ...]]
    models_differ: bool = False
    """Whether the policy differs from the reference model. Checked only if the round may use the reference."""

    def __call__(self, prompts: Sequence[Prompt]) -> Generator[list[Group], None, None]:
        if not prompts:
            return
        settings = self.settings
        models = self.round.models
        named = {source for sources in self.sources.values() for source in sources}
        generators.check_can_supply(settings.generator, settings.sampler, named)
        uses_reference = any(source.reference for source in named) or settings.sampler.traits.needs_implicit_rewards
        if uses_reference and models.reference is None:
            raise CurriError(f"The {settings.sampler} needs the reference, but the trainer has none. Pass a ref_model.")
        # Enter the judge first, so that the sampling phase accounts for the judge's memory.
        with settings.judge.entered(), models.phase(backend_of(settings.generator)):
            may_use_reference = uses_reference or (settings.sampler.traits.redraw and models.reference is not None)
            self.models_differ = bool(may_use_reference) and models.differ(prompts[0].ids[-32:])
            for _, groups in models.in_chunks(self._make_groups, prompts, PROMPTS_PER_CHUNK):
                yield groups

    def _make_groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        groups = self._sample([(prompt, self.sources[prompt.number, prompt.repeat]) for prompt in prompts], "")
        if self.settings.sampler.traits.redraw:
            groups = self._redraw(groups)
        self._judge(groups)
        return [self._as_group(group) for group in groups]

    def _as_group(self, pending: _PendingGroup) -> Group:
        prompt = pending.prompt
        uses_both_models = all(any(response.source[model] for response in pending.responses) for model in (0, 1))
        return Group(
            prompt.number,
            prompt.row["prompt"],
            prompt.ids,
            pending.responses,
            mixed=self.models_differ and uses_both_models,
            effective_sample_size=pending.effective_sample_size,
            implicit_rewards=pending.implicit if self.settings.sampler.traits.needs_implicit_rewards else (),
            rewards_by_judge=pending.rewards_by_judge,
        )

    def _sample(self, wanted: Sequence[tuple[Prompt, _Sources]], attempt: str) -> list[_PendingGroup]:
        """Sample one completion for each source of each prompt. A different `attempt` gives different seeds."""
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
        elif self.models_differ:
            responses = [(prompt, sample.token_ids) for (prompt, _, _), sample in zip(slots, samples, strict=True)]
            implicit = self.round.implicit_rewards(responses)
        else:
            implicit = [0.0] * len(samples)
        groups: list[_PendingGroup] = []
        for (prompt, side, source), sample, value in zip(slots, samples, implicit, strict=True):
            if side == 0:
                groups.append(_PendingGroup(prompt, [], [], [], sizes[len(groups)]))
            groups[-1].responses.append(Response(sample.text, sample.token_ids, None, source, sample.truncated))
            groups[-1].implicit.append(value)
            groups[-1].answers.append(sample.answer)
        return groups

    def _draw(self, requests: Sequence[Sequence[GenerationRequest]]) -> tuple[list[Sample], list[float | None]]:
        """Return the samples for all prompts' requests in one list, and each prompt's effective sample size."""
        settings = self.settings
        models = self.round.models

        def draw(batch: Sequence[GenerationRequest]) -> list[Sample]:
            return generators.sample_for_training(
                settings.generator, models, batch, settings.decoding, self.models_differ
            )

        proposals = settings.sampler.traits.proposals
        if not proposals:
            return draw([request for group in requests for request in group]), [None] * len(requests)
        if not self.models_differ:
            requests = [
                [dataclasses.replace(request, source=generators.policy_only(request.source)) for request in group]
                for group in requests
            ]
        samples, sizes = resample(requests, proposals, draw, models, settings.decoding.temperature)
        return [sample for group in samples for sample in group], sizes

    def _redraw(self, groups: list[_PendingGroup]) -> list[_PendingGroup]:
        """Replace the groups for which the sampler's `redraw` asks for new completions."""
        wanted = {}
        for index, group in enumerate(groups):
            candidates = [*map(as_candidate, group.responses, group.implicit)]
            context = self.settings.context(self.round, "redraw", group.prompt)
            if sources := calls.redraw(self.settings.sampler, candidates, context, self.round.keeps_groups):
                wanted[index] = (group.prompt, sources)
        replaced = dict(zip(wanted, self._sample(list(wanted.values()), "redrawn"), strict=True))
        return [replaced.get(index, group) for index, group in enumerate(groups)]

    def _judge(self, groups: list[_PendingGroup]) -> None:
        """Set the reward of each response, in place."""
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

    def _keep_rewards_by_judge(self, groups: list[_PendingGroup], verdicts: list[list[float | None]]) -> None:
        """Keep each judge's own rewards if the final ones will differ: in a sum of judges, or with a penalty."""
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


def _is_mixed(request: GenerationRequest) -> bool:
    return request.source not in (POLICY, REFERENCE)


def _log_weights(
    models: Models,
    requests: Sequence[GenerationRequest],
    samples: Sequence[Sample],
    sources: Sequence[Source],
    temperature: float,
) -> np.ndarray:
    """Return log(source / policy) of each sample at `temperature`, with shape (samples, sources)."""

    def log_ratios(tokens: Tensor, policy: Tensor, reference: Tensor) -> Tensor:
        mixes = (source.policy * policy + source.reference * reference for source in sources)
        found = torch.stack([likelihood.log_prob_of(tokens, logits / temperature) for logits in mixes], 1)
        return found - likelihood.log_prob_of(tokens, policy / temperature)[:, None]

    prompts = [request.prompt_ids or () for request in requests]
    responses = [sample.token_ids for sample in samples]
    found = likelihood.per_token(models.engine.networks, prompts, responses, log_ratios)
    return np.array([np.sum(values, 0) for values in found])
