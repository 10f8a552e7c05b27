"""Responses from a mix of logits, on an engine that cannot mix them: sampling-importance-resampling."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationRequest, Sample, Source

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
