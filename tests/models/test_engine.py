import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from curri_plugins import CurriError, Source
from curri_plugins.base.seeds import derive_seed
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import cache, likelihood
from curri_plugins.models.generation.budget import Budget
from curri_plugins.models.generation.draw import Decoding, Request, distribution, draw, exact_kl
from curri_plugins.models.generation.engine import Engine
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.references.drift import estimate_kl
from tests import tiny

SOURCES = [Source(1, 0), Source(0, 1), Source(1.5, -0.5), Source(0.5, 0.5)]
ENDS = {1, 7, 8, 9, 10, 11}


def some_requests(prompts=6, sources=SOURCES):
    rng = random.Random(0)
    ids = [tuple(rng.choices(range(3, 60), k=rng.randint(1, 25))) for _ in range(prompts)]
    return [Request(p, seed, rng.randint(1, 10), s) for seed, (p, s) in enumerate(itertools.product(ids, sources))]


def plain_sample(policy, reference, request, temperature=1.0):
    """No cache, no batch: the whole sequence through both models for every token."""
    tokens, log_probs = [], []
    for uniform in np.random.default_rng(request.seed).random(request.max_new_tokens):
        logits = [tiny.plain_logits(model, [*request.prompt, *tokens])[-1] for model in (policy, reference)]
        mixed = request.source.policy * logits[0] + request.source.reference * logits[1]
        tokens.append(int(((mixed / temperature).softmax(-1).cumsum(-1) > uniform).nonzero()[0]))
        log_probs.append(float(mixed.log_softmax(-1)[tokens[-1]]))
        if tokens[-1] in ENDS:
            break
    return tokens, log_probs


def engine_for(family="llama"):
    policy, reference = tiny.model(family, seed=0), tiny.model(family, seed=1)
    return Engine(Network(policy), Network(reference), lambda is_chat: ENDS), policy, reference


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_engine_draws_what_a_plain_loop_does(family):
    engine, policy, reference = engine_for(family)
    requests = some_requests()
    expected = [plain_sample(policy, reference, request, 0.7) for request in requests]
    for tokens, engine.tokens_per_sync in ((10_000, 1), (10_000, 4), (150, 1), (150, 4), (1, 1)):
        engine.budget = Budget(tokens, 256)  # One batch; refills; a row at a time.
        responses = engine.sample(requests, Decoding(0.7))
        assert [response.token_ids for response in responses] == [tokens for tokens, _ in expected]
        for response, (_, log_probs) in zip(responses, expected, strict=True):
            assert response.log_probs == pytest.approx(log_probs, abs=1e-4)
    assert {response.ended for response in responses} == {True, False}
    assert engine.networks[0].can_be_routed == (family not in tiny.CANNOT_BE_ROUTED)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_that_grows_gives_the_same_tokens(family, monkeypatch):
    monkeypatch.setattr(cache, "_MIN_GROWTH", 2)
    engine, policy, reference = engine_for(family)
    requests = [replace(request, max_new_tokens=30) for request in some_requests(3, [Source(1, 0)] * 8)]
    expected = [plain_sample(policy, reference, request)[0] for request in requests]
    assert [response.token_ids for response in engine.sample(requests, Decoding())] == expected


def test_the_cache_holds_the_tokens_that_were_drawn_and_not_the_limit(monkeypatch):
    def attend(block, *args, **kwargs):
        sizes.append(block._stores[0].shape[0] * block._stores[0].shape[2])
        return stock(block, *args, **kwargs)

    sizes, stock = [], cache.Block.attend
    monkeypatch.setattr(cache.Block, "attend", attend)
    requests = [Request((3, 4, 5), seed, 10_000) for seed in range(8)]
    engine_for()[0].sample(requests, Decoding())
    assert max(sizes) < 1000


def test_mixed_samples_follow_the_mixed_distribution():
    engine, policy, reference = engine_for()
    drawn = engine.sample([Request((5, 6), seed, 1, Source(1.5, -0.5)) for seed in range(20_000)], Decoding(0.7))
    p, q = (tiny.plain_logits(model, [5, 6])[-1].softmax(-1) for model in (policy, reference))
    expected = (p**1.5 / q**0.5) ** (1 / 0.7)
    counts = Counter(response.token_ids[0] for response in drawn)
    found = torch.tensor([counts[token] / len(drawn) for token in range(len(p))])
    assert (found - expected / expected.sum()).abs().sum() / 2 < 0.02
    assert (found - p).abs().sum() / 2 > 0.2


@pytest.mark.parametrize(("top_k", "top_p"), [(5, None), (None, 0.6), (10, 0.5), (1000, 1.0)])
def test_truncation_is_that_of_transformers(top_k, top_p):
    logits = expected = torch.randn(8, 50, generator=torch.Generator().manual_seed(0)) * 2
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p or 1.0)):
        expected = warper(None, expected)
    found = distribution(logits, Decoding(0.7, top_k, top_p))
    torch.testing.assert_close(found / found.sum(-1, keepdim=True), expected.softmax(-1))


def test_top_k_keeps_the_tokens_that_tie_with_the_last_one():
    logits = torch.tensor([[2.0, 1.0, 1.0, 0.0]])
    expected = TopKLogitsWarper(2)(None, logits).isfinite()
    assert torch.equal(distribution(logits, Decoding(top_k=2)) > 0, expected)


def test_a_token_without_probability_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0.0, 0.0, -torch.inf]] * 2)
    assert draw(logits, torch.tensor([0.0, 1.0]), Decoding())[0].tolist() == [1, 2]


def test_work_is_not_repeated_or_wasted():
    engine, policy, reference = engine_for()
    engine.tokens_per_sync = 1
    engine.sample([Request((5,), 0, 1, Source(0.5, 0.5))], Decoding())  # The check of the route.
    seen = {policy: [], reference: []}
    for model in seen:
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args, m=model: seen[m].append(args[0].numel()))
    requests = [Request(tuple(range(12, 32)), seed, 10) for seed in range(8)] + [Request((4, 5), 0, 5, Source(0, 1))]
    *by_policy, by_reference = engine.sample(requests, Decoding())
    assert sum(seen[policy]) == 20 + sum(len(response.token_ids) - 1 for response in by_policy)
    assert sum(seen[reference]) == 2 + len(by_reference.token_ids) - 1


def test_new_rows_join_before_the_longest_has_finished():
    model, rows_per_call = tiny.model(), []
    engine = Engine(Network(model), None, lambda is_chat: ())
    engine.budget, engine.tokens_per_sync = Budget(200, 256), 1
    engine.sample([Request((5,), 0, 1)], Decoding())
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows_per_call.append(len(args[0])))
    engine.sample([Request((4,), 0, 100), *(Request((5 + n,), n, 10) for n in range(40))], Decoding())
    assert len(rows_per_call) < 110  # The forty short rows, ten at a time, ride along with the long one.


def test_running_out_of_memory_shrinks_the_batch(capsys):
    engine, policy, _ = engine_for()
    expected = [response.token_ids for response in engine.sample(some_requests(), Decoding())]
    limit = [3]

    def run_out(module, args):
        if len(args[0]) > limit[0]:
            raise torch.OutOfMemoryError("out of memory")

    policy.get_input_embeddings().register_forward_pre_hook(run_out)
    assert [response.token_ids for response in engine.sample(some_requests(), Decoding())] == expected
    assert "ran out of memory" in capsys.readouterr().out
    limit[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        engine.sample(some_requests(), Decoding())


def test_checkpointing_and_dropout_change_nothing_and_modes_come_back():
    requests, model = some_requests(sources=SOURCES[:1]), tiny.model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    expected = [plain_sample(model, model, request)[0] for request in requests]
    model.train().gradient_checkpointing_enable()
    model.transformer.h[0].eval()
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    assert [
        r.token_ids for r in Engine(Network(model), None, lambda is_chat: ENDS).sample(requests, Decoding())
    ] == expected
    assert [module.training for module in model.modules()] == modes
    assert model.is_gradient_checkpointing
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_model_that_routing_gets_wrong_uses_its_own_cache():
    model = tiny.model()
    # Positions taken from the order in the batch, as a model that ignores position_ids would.
    model.model.register_forward_pre_hook(lambda _, a, k: (a, {**k, "position_ids": None}), with_kwargs=True)
    request, network = Request((20, 21, 22), 0, 8), Network(model)
    assert (
        Engine(network, None, lambda is_chat: ENDS).sample([request], Decoding())[0].token_ids
        == plain_sample(model, model, request)[0]
    )
    assert network.can_be_routed is False


def test_nan_logits_are_an_error():
    model = tiny.model()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(CurriError, match="NaN"):
        Engine(Network(model), None, lambda is_chat: ENDS).sample([Request((5,), 0, 2)], Decoding())


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_short_prompt_scores_the_same_beside_a_long_one(family):
    model, prompts, responses = tiny.model(family), [[5], list(range(10, 50))], [[7, 8, 1], [9]]
    found = likelihood.log_probs(Network(model), prompts, responses)
    for values, prompt, response in zip(found, prompts, responses, strict=True):
        assert values == pytest.approx(tiny.plain_log_probs(model, prompt, response).tolist(), abs=1e-5)


def test_exact_kl_by_hand():
    # KL((1/2, 1/2, 0) ‖ (1/4, 1/2, 1/4)) = 1/2 · ln 2.
    policy, reference = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log()
    assert exact_kl(policy + 3, reference).item() == pytest.approx(0.5 * np.log(2))


@pytest.mark.parametrize("per", ["token", "sequence"])
def test_the_kl_estimate_matches_a_plain_calculation(per):
    policy, reference = tiny.model("gpt2", seed=0), tiny.model("gpt2", seed=1)
    policy.generation_config.update(do_sample=True, top_k=1, temperature=0.1, eos_token_id=sorted(ENDS))
    chat_tokenizer, prompts = ChatTokenizer(tiny.tokenizer(), policy), [[5], list(range(12, 40)), [20, 21, 22]]
    values = []
    for number, prompt in enumerate(prompts):
        tokens, _ = plain_sample(policy, reference, Request(tuple(prompt), derive_seed(3, number), 9))
        p, q = (tiny.plain_logits(m, prompt + tokens)[len(prompt) - 1 : -1].softmax(-1) for m in (policy, reference))
        values += (p * (p / q).log()).sum(-1).tolist()

    def estimate(other):
        return estimate_kl(
            Models(Network(policy), Network(other), chat_tokenizer), prompts, seed=3, max_new_tokens=9, per=per
        )

    assert estimate(reference) == pytest.approx(sum(values) / (len(values) if per == "token" else 3), rel=1e-4)
    assert estimate(tiny.model("gpt2", seed=0)) == 0
