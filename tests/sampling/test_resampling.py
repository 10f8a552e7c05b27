import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from curri_plugins import CurriError, GenerationRequest, OnlineSamplingCallback, Sample, attach, online_dataset
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.plugins.protocols import POLICY
from curri_plugins.sampling.online import resample
from curri_plugins.sampling.samplers import BEYOND_POLICY, HALFWAY
from tests import tiny

PROMPT, TEMPERATURE, PROMPTS = (2, 1), 0.7, 1500
RESPONSES = list(itertools.product(range(3), repeat=2))
POLICY_MODEL, REFERENCE_MODEL = (tiny.model(seed=seed, vocab_size=3, initializer_range=0.1) for seed in (0, 2))


def enumerated(source):
    """The probability of each response of two tokens, with the logits mixed token by token."""
    found = []
    for response in RESPONSES:
        policy, reference = (tiny.plain_logits(m, PROMPT + response)[1:-1] for m in (POLICY_MODEL, REFERENCE_MODEL))
        mixed = ((source.policy * policy + source.reference * reference) / TEMPERATURE).softmax(-1)
        found.append(mixed[[0, 1], list(response)].prod().item())
    return np.array(found) / sum(found)


def distances(proposals):
    """The total variation from each of Mix-P's two sources, and the mean effective sample size."""
    rng, policy = np.random.default_rng(0), enumerated(POLICY)

    def draw(requests):
        assert {request.source for request in requests} == {POLICY}
        return [Sample(list(RESPONSES[n]), [], "", True) for n in rng.choice(len(policy), len(requests), p=policy)]

    sources = BEYOND_POLICY, HALFWAY
    wanted = [
        [GenerationRequest({}, 2 * number + side, 2, source, PROMPT) for side, source in enumerate(sources)]
        for number in range(PROMPTS)
    ]
    models = Models(Network(POLICY_MODEL), Network(REFERENCE_MODEL), ChatTokenizer(tiny.tokenizer()))
    samples, sizes = resample(wanted, proposals, draw, models, TEMPERATURE)
    assert all(first is not second for first, second in samples)
    counts = [Counter(tuple(pair[side].token_ids) for pair in samples) for side in (0, 1)]
    found = [np.array([count[response] for response in RESPONSES]) / PROMPTS for count in counts]
    return [abs(own - enumerated(source)).sum() / 2 for own, source in zip(found, sources, strict=True)], np.mean(sizes)


@pytest.mark.slow
def test_it_approaches_exact_mix_p_as_the_proposals_grow():
    unweighted = [abs(enumerated(POLICY) - enumerated(source)).sum() / 2 for source in (BEYOND_POLICY, HALFWAY)]
    (few, few_size), (many, many_size) = distances(3), distances(64)
    for side in (0, 1):
        assert many[side] < 0.05 < few[side] < unweighted[side]
    assert 1 < few_size < 3 < many_size < 64


def test_only_the_pair_is_judged_and_the_effective_sample_size_is_logged(tmp_path):
    judged, drawn = [], []

    def judge(prompts, completions):
        judged.extend(completions)
        return tiny.likes_a(prompts, completions)

    def generator(requests, context):
        drawn.append(len(requests))
        return context.sample_locally(requests)

    generator.sources = (POLICY,)
    options = {"max_new_tokens": 3, "generator": generator, "proposals": 5, "mix_ratio": 1.0}
    sampling = OnlineSamplingCallback("mix_p_resampled", judge, **options)
    trainer = attach(tiny.trainer(tmp_path, sampling, data=online_dataset(tiny.prompts(4)), num_train_epochs=2))
    trainer.train()
    assert (drawn, len(judged)) == ([8, 20], 16)  # In the first round the two models are the same.
    pairs = tiny.round_pairs(tmp_path, 2)
    sizes = torch.tensor([pair["effective_sample_size"] for pair in pairs])
    assert tiny.logged(trainer, "curri/effective_sample_size") == pytest.approx([sizes.mean().item()] * 2)
    assert 1 <= sizes.min() < sizes.max() < 5
    assert {tuple(pair[side]["source"]) for pair in pairs for side in ("chosen", "rejected")} == {
        BEYOND_POLICY,
        HALFWAY,
    }


@pytest.mark.parametrize(("options", "message"), [({"top_k": 5}, "never proposes"), ({"proposals": 2}, "proposals=2")])
def test_refusals(options, message):
    with pytest.raises(CurriError, match=message):
        OnlineSamplingCallback("mix_p_resampled", tiny.likes_a, **options)
