"""Against a real OpenAI-compatible server, which holds the same tiny model as we do."""

import math
import statistics

import pytest
from datasets import Dataset

from curri_plugins import (
    CurriError,
    CurriWarning,
    GenerationContext,
    GenerationRequest,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    attach,
    online_dataset,
    score_prompts,
)
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling.generators import ServerGenerator
from tests import servers, tiny

pytestmark = pytest.mark.xdist_group("llama.cpp")
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with servers.llama_cpp(tmp_path_factory.mktemp("llama")) as address:
        yield address


def saying(url, name, grammar):
    return {"name": name, "base_url": url, "request": {"grammar": f"root ::= {grammar}"}}


def build(folder, *callbacks, **args):
    data, given = online_dataset(["One", "Two", "Three", "Four"]), {"processing_class": servers.byte_tokenizer()}
    return attach(tiny.trainer(folder, *callbacks, data=data, policy=servers.byte_model(), given=given, **args))


@pytest.mark.parametrize("prompt", ["Hello", CHAT])
def test_the_spread_through_the_server_is_that_of_our_own_log_probabilities(url, prompt, monkeypatch):
    samples, stock = [], ServerGenerator.__call__
    server = {"name": "server", "base_url": url, "revision": "1"}
    scorer = resolve("prompt_scorer", "perplexity_spread", max_new_tokens=12, generator=server)
    monkeypatch.setattr(ServerGenerator, "__call__", lambda *args: samples.extend(stock(*args)) or samples)
    data = Dataset.from_dict({"prompt": [prompt]})
    (found,) = score_prompts(data, None, scorer.instance)["prompt_complexity"]
    ids, model = ChatTokenizer(servers.byte_tokenizer()).encode(prompt), servers.byte_model()
    expected = [math.exp(-tiny.plain_log_probs(model, ids, s.token_ids).mean()) for s in samples if s.token_ids]
    assert found == pytest.approx(statistics.stdev(expected), rel=0.02)
    assert {sample.truncated for sample in samples} == {True, False}
    assert list(score_prompts(data, None, scorer.instance)["prompt_complexity"]) == [found]
    assert len(samples) == 10


def test_the_servers_own_truncation_is_off(url):
    requests = [GenerationRequest({"prompt": "a"}, seed, 1) for seed in range(150)]
    samples = ServerGenerator(base_url=url)(requests, GenerationContext(3.0, None, None, None))
    assert len({sample.text for sample in samples}) > 45  # Its default is the top 40.


def test_a_judge_that_always_says_first_gives_ties(url):
    assert resolve("judge", saying(url, "llm_compare", '"[[A]]"')).instance([CHAT] * 2, ["Hi", "Go away"]) == [0.5, 0.5]


def test_it_supplies_the_references_responses_and_judges_a_run(url, tmp_path):
    callback = OnlineSamplingCallback(
        "hybrid",
        saying(url, "llm_score", '"So: [[" [1-9] "]]"'),
        max_new_tokens=5,
        top_k=1,
        generator={"name": "server", "base_url": url},
    )
    trainer, passes = build(tmp_path, callback, num_train_epochs=2), []
    trainer.ref_model.register_forward_hook(lambda *_: passes.append(None))
    trainer.train()
    assert len(passes) == 2 + 4  # A comparison of the two models in each round, and the steps.
    for pair in tiny.round_pairs(tmp_path, 2):
        (response,) = (pair[side] for side in ("chosen", "rejected") if pair[side]["source"] == [0, 1])
        logits = tiny.plain_logits(servers.byte_model(), pair["prompt_ids"] + response["token_ids"])
        assert response["token_ids"] == logits[len(pair["prompt_ids"]) - 1 : -1].argmax(-1).tolist()
        assert response["reward"] in range(1, 10)


@pytest.mark.parametrize(
    ("sampler", "serves", "others", "message"),
    [
        ("mix_p", "policy", [], "cannot mix logits"),
        (lambda context: [(1, 0), (2, -1)], "reference", [], "cannot mix logits"),
        ("on_policy", "reference", [], "never asks for"),
        ("on_policy", "policy", [], "one round only"),
        ("hybrid", "reference", [ReferenceUpdateCallback], "the reference moves"),
    ],
)
def test_what_a_server_cannot_supply_is_refused(url, tmp_path, sampler, serves, others, message):
    def train():
        generator = {"name": "server", "base_url": url, "serves": serves}
        callback = OnlineSamplingCallback(sampler, tiny.likes_a, max_new_tokens=4, generator=generator)
        build(tmp_path, callback, *(make() for make in others), num_train_epochs=2).train()

    with pytest.raises(CurriError, match=message):
        train()


def test_a_prompt_that_is_too_long_for_the_server_is_counted_and_gets_the_median(url):
    scorer = {
        "name": "perplexity_spread",
        "samples": 4,
        "max_new_tokens": 4,
        "generator": {"name": "server", "base_url": url},
    }
    with pytest.warns(CurriWarning, match="could not score 1 of 2"):
        found = score_prompts(Dataset.from_dict({"prompt": ["Hello", "a" * 5000]}), None, scorer)["prompt_complexity"]
    assert found[0] == found[1] > 0
