"""With `PackingCallback`, our engine samples GRPO's and RLOO's completions, from TRL's distribution."""

import math

import pytest
import torch
from datasets import Dataset
from scipy.stats import chisquare
from trl.trainer import grpo_trainer

from curri_plugins import PackingCallback
from curri_plugins.models.generation import budget
from curri_plugins.models.generation.engine import Engine
from tests import tiny
from tests.rewarded import Judge, build

DRAWS = 2000


@pytest.fixture
def engine_calls(monkeypatch):
    def sample(engine, requests, *args, **kwargs):
        calls.append(len(requests))
        return stock(engine, requests, *args, **kwargs)

    calls, stock = [], Engine.sample
    monkeypatch.setattr(Engine, "sample", sample)
    return calls


def sampled(folder, *callbacks, policy=None, draws=DRAWS, **options):
    """The trainer, and its completions of one prompt."""
    completions = []

    def reward(completion_ids, **_):
        completions.extend(completion_ids)
        return [0.0] * len(completion_ids)

    given = {"train_dataset": Dataset.from_dict({"prompt": ["t0 a b"] * draws})}
    settings = {"per_device_train_batch_size": draws, "max_steps": 1, "max_completion_length": 2} | options
    trainer = build(folder, reward, *callbacks, policy=policy or tiny.model(), given=given, beta=0.0, **settings)
    trainer.train()
    return trainer, completions


def next_token_probabilities(trainer, tokens):
    """What `generate` draws from, under the trainer's settings."""
    ids = torch.tensor([tiny.tokenizer()("t0 a b")["input_ids"] + tokens], device=trainer.model.device)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    output = trainer.model.eval().generate(ids, generation_config=trainer.generation_config, **settings)
    return output.scores[0][0].double().softmax(-1).cpu()


def assert_drawn_from(tokens, probabilities):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * len(tokens)
    is_common = expected >= 5
    if expected[~is_common].sum() > 0:
        counts, expected = (torch.cat([each[is_common], each[~is_common].sum()[None]]) for each in (counts, expected))
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "of_model"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_p": 0.8}, {}),
        ({"top_k": 5, "kind": "RLOO"}, {}),
        ({"generation_kwargs": {"top_k": 7, "temperature": 1.5}}, {}),
        ({}, {"do_sample": True, "temperature": 0.3, "top_k": 3, "top_p": 0.5}),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_the_tokens_follow_the_distribution_of_generate(tmp_path, engine_calls, options, of_model):
    policy = tiny.model()
    policy.generation_config.update(**of_model)
    trainer, completions = sampled(tmp_path, PackingCallback(), policy=policy, **options)
    assert engine_calls == [DRAWS]
    first = next_token_probabilities(trainer, [])
    assert_drawn_from([ids[0] for ids in completions], first)
    likeliest = int(first.index_fill(0, torch.tensor(tiny.EOS), 0).argmax())
    following = [ids[1] for ids in completions if ids[0] == likeliest]
    assert_drawn_from(following, next_token_probabilities(trainer, [likeliest]))


def test_that_test_can_tell_another_temperature(tmp_path):
    trainer, completions = sampled(tmp_path, PackingCallback())
    trainer.generation_config.temperature = 0.8
    with pytest.raises(AssertionError):
        assert_drawn_from([ids[0] for ids in completions], next_token_probabilities(trainer, []))


@pytest.mark.parametrize(
    ("other_end", "options"), [(None, {}), (9, {}), (None, {"generation_kwargs": {"eos_token_id": 9}})]
)
def test_completions_end_where_trls_do(tmp_path, other_end, options):
    """With one possible token, both must give the very same completions."""

    def completions(*callbacks):
        policy = tiny.dictate(tiny.model(), [7, 9, 10, tiny.EOS, 11], after=8)
        policy.generation_config.eos_token_id = [tiny.EOS, other_end] if other_end else tiny.EOS
        return sampled(tmp_path, *callbacks, policy=policy, draws=4, max_completion_length=6, **options)[1]

    assert completions(PackingCallback()) == completions()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"min_p": 0.1}, "min_p=0.1"),
        ({"repetition_penalty": 1.2}, "repetition_penalty=1.2"),
        ({"generation_kwargs": {"suppress_tokens": [7]}}, "suppress_tokens=[7]"),
        ({"policy": lambda: tiny.model("mistral"), "max_completion_length": 5}, "a sliding window"),
        ({"policy": lambda: tiny.model("bloom")}, "the model's architecture"),
        ({"policy": lambda: tiny.model(attention_dropout=0.1)}, "dropout"),
    ],
)
@pytest.mark.filterwarnings("ignore::curri_plugins.CurriWarning")
@pytest.mark.matrix
def test_what_the_engine_lacks_is_left_to_trl_with_one_notice(tmp_path, capsys, engine_calls, options, reason):
    def completions(*callbacks):
        policy = options.get("policy", tiny.model)()
        return sampled(tmp_path, *callbacks, **options | {"policy": policy, "draws": 8, "max_steps": 2})[1]

    assert completions(PackingCallback())[:8] == completions()[:8]
    assert engine_calls == []
    assert capsys.readouterr().out.count(f"leaves generation to TRL, because of {reason}") == 1


def test_rows_that_end_early_are_padded_as_generate_pads_them(tmp_path):
    """TRL does not cut a row at an end token from `generation_kwargs`, so it keeps the padding."""
    settings = {"generation_kwargs": {"eos_token_id": list(range(7, 40)), "pad_token_id": 2}}
    _, completions = sampled(tmp_path, PackingCallback(), draws=16, max_completion_length=6, **settings)
    tails = [ids[1:] for ids in completions if 7 <= ids[0] < 40]
    assert {token for tail in tails for token in tail} == {2}


def test_all_rows_are_sampled_at_once_however_high_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda device: 2**16)
    policy, rows = tiny.model(), []
    policy.lm_head.register_forward_hook(lambda module, args, logits: rows.append(len(logits)))
    sampled(tmp_path, PackingCallback(), policy=policy, draws=16, max_completion_length=100)
    assert max(rows) > 12


def test_the_seed_decides_the_completions_and_no_two_steps_share_them(tmp_path):
    def completions(seed):
        return sampled(tmp_path, PackingCallback(), draws=16, max_steps=2, seed=seed)[1]

    first = completions(1)
    assert first == completions(1) != completions(2)
    assert first[:16] != first[16:]


def test_lora_samples_from_the_adapted_model_and_keeps_its_base_weights(tmp_path, engine_calls):
    lora = tiny.lora(init_lora_weights=False, lora_alpha=32)
    trainer, completions = sampled(tmp_path, PackingCallback(), peft=lora, max_completion_length=20, draws=400)
    assert engine_calls == [400]
    assert_drawn_from([ids[0] for ids in completions], next_token_probabilities(trainer, []))
    assert tiny.same(tiny.weights(trainer.model.unload()), tiny.weights(tiny.model()))


@pytest.mark.skipif(tiny.IS_TRL_1_0, reason="its tools need jmespath")
def test_it_goes_on_after_a_tool_call(tmp_path, monkeypatch, engine_calls):
    def look_up() -> str:
        """Look something up."""
        return "c d"

    def parse_response(tokenizer, ids, **_):
        calls = {"tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]}
        return {"role": "assistant", "content": "a"} | (calls if len(ids) % 2 else {})

    monkeypatch.setattr(grpo_trainer, "parse_response", parse_response)
    template = tiny.TEMPLATE.replace("{% if m.tool_calls is defined %}tool {% endif %}", "{{ m.tool_calls or '' }} ")
    tokenizer = tiny.tokenizer(chat_template=template)
    tokenizer.response_template = {}
    rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": "a"}]] * 4, "number": [2] * 4})
    given = {"train_dataset": rows, "tools": [look_up], "processing_class": tokenizer}
    settings = {"max_steps": 1, "max_completion_length": 90, "max_tool_calling_iterations": 1}
    trainer = build(tmp_path, Judge(), PackingCallback(), given=given, **settings)
    trainer.train()
    calls = tiny.logged(trainer, "tools/call_frequency")[0] * 8
    assert engine_calls[0] == 8
    assert 0 < engine_calls[1] <= calls
    assert 0 < tiny.logged(trainer, "grad_norm")[0] < math.inf
