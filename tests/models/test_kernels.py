"""Each way to a packed batch's attention, with its gradients. The kernels of a GPU are played by plain code."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface

from curri_plugins.models.attention import packed, route
from curri_plugins.models.attention.packed import Packed, varlen_kernel
from tests import tiny
from tests.counting import Operations

CPU = torch.device("cpu")
PROMPT = [5, 6, 7, 8, 9, 10]
SEQUENCES = [[*PROMPT, 11, 12, 13], [*PROMPT, 14], [20, 21], [*PROMPT, 11, 15, 16, 17], PROMPT[:3]]


def varlen(query, key, value, query_ends, key_ends, most_queries, most_keys, *, window_size, scale, **options):
    """As Flash Attention documents it: the mask is aligned at the end, and a window includes both of its bounds."""
    assert (query_ends.dtype, window_size[1]) == (torch.int32, 0)
    assert (query_ends.diff().max(), key_ends.diff().max()) == (most_queries, most_keys)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(query_ends), itertools.pairwise(key_ends), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * (scale or query.shape[-1] ** -0.5)
        if softcap := options.get("softcap"):
            scores = softcap * (scores / softcap).tanh()
        back = (torch.arange(d - c)[-int(b - a) :, None] - torch.arange(d - c)).to(query.device)
        hidden = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value[c:d]))
    varlen.calls += 1
    return torch.cat(outputs)


def flash(module, query, key, value, mask, *, scaling, sliding_window=None, softcap=None, **kwargs):
    assert (module.config._attn_implementation, mask) == ("flash_stand_in", None)
    lengths = (kwargs[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    states = (each[0].transpose(0, 1) for each in (query, key, value))
    window = ((sliding_window or 0) - 1, 0)
    return varlen(*states, *lengths, window_size=window, scale=scaling, softcap=softcap)[None], None


AttentionInterface.register("flash_stand_in", flash)


def packed_logits(model, sequences):
    batch = Packed(sequences, model.device)
    with route.routed(model, batch):
        logits = model(**batch.model_inputs(), use_cache=False).logits[0]
    return [logits[indices[: len(ids)]] for ids, indices in zip(sequences, batch.indices, strict=True)]


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *itertools.product(["llama", "gpt2", "mistral", "gemma3_text"], ["varlen", "one_by_one"]),
        *itertools.product(["llama", "gemma2"], ["flash", "one_by_one"]),
    ],
)
def test_values_and_gradients_are_those_of_whole_sequences(monkeypatch, family, way):
    def outcome(logits):
        loss = sum(each.log_softmax(-1)[:, 3].sum() for each in logits)
        return logits, torch.autograd.grad(loss, list(model.parameters()))

    model, varlen.calls = tiny.model(family).eval(), 0
    expected = outcome([model(input_ids=torch.tensor([ids], device=model.device)).logits[0] for ids in SEQUENCES])
    monkeypatch.setattr(packed, "_QUERIES_PER_CALL", 4)
    monkeypatch.setattr(packed, "shares_heads", lambda device: False)
    if way == "varlen":
        monkeypatch.setattr(packed, "varlen_kernel", lambda *_: varlen)
    elif way == "flash":
        model.config._attn_implementation = "flash_stand_in"
    with Operations() as operations:
        found = outcome(packed_logits(model, SEQUENCES))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    assert varlen.calls == (0 if way == "one_by_one" else 2)
    forward = [args for name, args in operations.calls if "scaled_dot_product" in name and "backward" not in name]
    assert all(query.shape[1] == key.shape[1] for query, key, *_ in forward)
    if way == "one_by_one" and family != "gemma2":
        assert sum(query.shape[2] for query, *_ in forward) == 2 * 15  # Each distinct token asks once in each layer.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_pytorchs_own_kernel_agrees_on_a_gpu(monkeypatch, family):
    def outcome():
        with torch.autocast("cuda", torch.bfloat16):
            logits = torch.cat(packed_logits(model, SEQUENCES)).float()
        return logits, torch.autograd.grad(logits.log_softmax(-1)[:, 3].sum(), model.model.embed_tokens.weight)[0]

    model, states = tiny.model(family).eval().cuda(), torch.zeros(1, 1, 8, dtype=torch.bfloat16, device="cuda")
    if varlen_kernel(states, states) is None:
        pytest.skip("this card or this PyTorch has no such kernel")
    found = outcome()
    monkeypatch.setattr(packed, "varlen_kernel", lambda *_: None)
    for ours, plain in zip(found, outcome(), strict=True):
        assert (ours - plain).norm() < 0.05 * plain.norm()


def test_a_mask_that_is_no_window_does_not_go_to_a_kernel():
    def window(mask_function):
        return route.MaskRule(None, "sdpa", lambda batch, head, q, k: mask_function(q, k)).window(20, CPU)

    assert window(lambda q, k: k <= q) == torch.inf
    assert window(lambda q, k: (k <= q) & (k > q - 4)) == 4
    assert window(lambda q, k: (k <= q) & (k // 4 == q // 4)) is None
    assert window(lambda q, k: (k <= q) | (k < 3)) is None


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_no_square_mask_is_built(family):
    model, length = tiny.model(family), 2000
    with torch.no_grad(), Operations() as operations:
        packed_logits(model, [[3 + n % 50 for n in range(length)]])
    assert operations.largest <= 256 * length


def test_tf32_is_read_after_transformers_has_set_it(monkeypatch):
    on_gpu = SimpleNamespace(shape=(1,), numel=lambda: 1, is_cuda=True, float=lambda: torch.tensor([0.0, 1.0]))
    off = SimpleNamespace(shape=(1,), float=lambda: torch.tensor([0.01, 1.0]))
    assert not route.outputs_agree(off, on_gpu, False)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert route.outputs_agree(off, on_gpu, False)
