"""What would be slow or large on a GPU, counted on a CPU."""

import copy

import pytest
import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer

from curri_plugins import CurriError, Source
from curri_plugins.models.generation import budget
from curri_plugins.models.generation.budget import Budget
from curri_plugins.models.generation.draw import Decoding, Request, draw
from curri_plugins.models.generation.engine import Engine
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters
from curri_plugins.models.weights.snapshot import Snapshot
from tests import tiny
from tests.counting import Operations, Transfers
from tests.models.test_engine import ENDS, plain_sample, some_requests

MIXED = Source(1.5, -0.5)


def warm(policy, reference=None, ends=()):
    engine = Engine(Network(policy), reference, lambda is_chat: ends)
    engine.sample([Request((5,), 0, 1, MIXED if reference else Source(1, 0))], Decoding())  # The check of the route.
    return engine


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_under_autocast_each_weight_is_cast_once(family):
    model, requests = tiny.model(family), [Request((5, 6), seed, 9) for seed in range(3)]
    model.forward = torch.autocast(tiny.DEVICE, torch.bfloat16)(model.forward)  # As Accelerate does.
    engine, before = warm(model), tiny.weights(model)
    with Operations() as operations:
        found = engine.sample(requests, Decoding())
    assert set(operations.casts_of(model).values()) == {1}
    for response in found:
        expected = tiny.plain_log_probs(model, (5, 6), response.token_ids).tolist()
        assert response.log_probs == pytest.approx(expected, abs=0.08)
    assert tiny.same(tiny.weights(model), before)
    assert not any("forward" in vars(module) for module in list(model.modules())[1:])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_weights_in_the_cpus_own_order_give_the_same(family):
    model, request = tiny.model(family, hidden_size=256), Request((5, 6), 0, 16)
    (found,) = warm(model, ends=ENDS).sample([request], Decoding())
    assert found.token_ids == plain_sample(model, model, request)[0]
    assert found.log_probs == pytest.approx(plain_sample(model, model, request)[1], abs=1e-3)


def test_a_snapshot_of_a_bias_alone_is_told_from_the_policy():
    model = tiny.model("gpt2").requires_grad_(False)
    bias = model.transformer.h[0].mlp.c_fc.bias.requires_grad_()
    snapshot = Snapshot(model)
    bias.data += 1
    with snapshot.on_device():
        engine = warm(model, Network(model, snapshot.selected))
        assert min(engine.sample([Request((5,), 0, 3)], Decoding(), measure_kl=True)[0].kl) > 1e-3


def test_the_host_waits_once_in_eight_tokens():
    def transfers(tokens):
        with Transfers() as counted:
            engine.sample([Request((5, 6), seed, tokens, MIXED) for seed in range(4)], Decoding(0.7), measure_kl=True)
        return counted

    engine = warm(tiny.model(), Network(tiny.model(seed=1)))
    engine.tokens_per_sync = 8
    short, long = transfers(8), transfers(88)
    assert long.syncs - short.syncs == 10
    assert long.uploads - short.uploads <= 70


def test_a_finished_row_costs_the_same_uploads_in_a_deeper_model():
    def uploads(layers):
        engine = warm(tiny.model(num_hidden_layers=layers))
        with Transfers() as counted:
            engine.sample([Request((5, 6), seed, 2 + seed) for seed in range(6)], Decoding())
        return counted.uploads

    assert uploads(2) == uploads(6)


def test_a_prompt_is_held_once_for_all_its_samples():
    engine, prompt = warm(tiny.model()), tuple(3 + n % 50 for n in range(100))
    with Operations() as operations:
        engine.sample([Request(prompt, seed, 4) for seed in range(10)], Decoding())
    decoding = operations.arguments_of("scaled_dot_product")[2:]
    assert [(query.shape, key.shape) for query, key, *_ in decoding[::2]] == [
        ((1, 2, 2 * 10, 8), (1, 2, 100 + 10 * step, 8)) for step in (1, 2, 3)
    ]
    assert {key.untyped_storage().nbytes() for _, key, *_ in decoding} == {4 * 2 * 130 * 8}


def test_a_prompt_with_many_samples_has_several_trees():
    model, requests = tiny.model("gemma3_text"), some_requests(2, [Source(1, 0)] * 20)
    found = warm(model, ends=ENDS).sample(requests, Decoding())
    assert [response.token_ids for response in found] == [plain_sample(model, model, r)[0] for r in requests]


@pytest.mark.parametrize(
    ("options", "has_moved", "passes"),
    [({}, False, 1), ({"rank_pattern": {"q_proj": 2}}, True, 1), ({"use_dora": True}, True, 2)],
)
def test_under_lora_both_models_share_a_pass_and_no_layer_is_switched(monkeypatch, options, has_moved, passes):
    model = get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False, **options))
    if has_moved:
        adapters.add_reference(model)
        for _, parameter in adapters.paired_parameters(model).values():
            parameter.data += 0.1 * torch.randn_like(parameter)
    reference = copy.deepcopy(model)
    reference.set_adapter("ref") if has_moved else reference.disable_adapter_layers()
    engine, requests = warm(model, Network.reference_of(model), ENDS), some_requests()
    expected = [plain_sample(model, reference, request) for request in requests]
    switches, calls = [], []
    for name in ("set_adapter", "enable_adapters"):
        stock = getattr(LoraLayer, name)
        monkeypatch.setattr(LoraLayer, name, lambda *args, stock=stock: switches.append(stock(*args)))
    for response, (tokens, log_probs) in zip(engine.sample(requests, Decoding()), expected, strict=True):
        assert (response.token_ids, response.log_probs) == (tokens, pytest.approx(log_probs, abs=1e-4))
    assert bool(switches) == (passes == 2)
    engine.end_tokens = lambda is_chat: ()
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    engine.sample([Request((5,), 0, 11, MIXED)], Decoding())
    assert len(calls) == 2 + 10 * passes


def test_a_draw_sums_no_floats_and_is_the_inverse_cdf():
    logits = 3 * torch.randn(500, 1000, generator=torch.Generator().manual_seed(0))
    uniforms = torch.linspace(0.001, 0.999, 500)
    with Operations() as operations:
        tokens, _ = draw(logits, uniforms, Decoding())
        draw(logits, uniforms, Decoding(top_p=0.5))
    assert {args[0].dtype for args in operations.arguments_of("cumsum")} == {torch.int64}
    assert torch.equal(tokens, (logits.double().softmax(-1).cumsum(-1) <= uniforms[:, None]).sum(-1))


def test_the_budget_follows_the_free_memory_unless_it_is_set(monkeypatch):
    engine = Engine(Network(tiny.model()), None, lambda is_chat: ())  # A token takes 256 bytes, a row 1,512.
    monkeypatch.setattr(budget, "free_memory", lambda device: 600_000)
    assert engine.fitting_budget() == Budget(1024, 32)
    monkeypatch.setenv(budget.MEMORY_VARIABLE, str(2**-20))
    monkeypatch.setenv(budget.ROWS_VARIABLE, "3")
    assert engine.fitting_budget() == Budget(4, 3)
    monkeypatch.setenv(budget.MEMORY_VARIABLE, "1")
    rows = []
    engine.networks[0].base.get_input_embeddings().register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    engine.sample([Request((5,), seed, 3) for seed in range(10)], Decoding())
    assert max(rows) == 3
    monkeypatch.setenv(budget.MEMORY_VARIABLE, "8GB")
    with pytest.raises(CurriError, match="CURRI_SAMPLING_GB='8GB' must be a number"):
        engine.fitting_budget()
