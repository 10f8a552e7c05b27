"""What is decided by a device that the tests may not have."""

from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import send_to_device

from curri_plugins import CurriError
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import decoders, likelihood, models
from curri_plugins.models.network import Network
from tests import tiny


def test_offloaded_weights_are_gathered_only_if_the_device_has_room(monkeypatch):
    def phase(free):
        monkeypatch.setattr(models.budget, "free_memory", lambda device: free if device.type == "cuda" else 10**12)
        with models.Models(Network(tiny.model().cpu()), None, ChatTokenizer(tiny.tokenizer())).phase():
            pass

    class Device(str):
        type = "cuda"

    monkeypatch.setattr(models, "PartialState", lambda: SimpleNamespace(device=Device("cuda:0")))
    monkeypatch.setattr(models.sharding, "is_sharded", lambda module: True)
    with pytest.raises(CurriError, match="offloaded, and cannot be gathered"):
        phase(free=1000)
    phase(free=10**9)


def test_a_model_that_is_split_over_devices_gets_the_fast_decoder():
    """Accelerate sends the arguments to the first device, here `meta`, and the last layer's states are on another."""

    def send_index(module, args, kwargs):
        return args, kwargs | {"logits_to_keep": send_to_device(kwargs.get("logits_to_keep", 0), "meta")}

    split, whole = Network(tiny.model().eval()), Network(tiny.model().eval())
    split.module.register_forward_pre_hook(send_index, with_kwargs=True)
    with torch.no_grad():
        assert decoders.can_be_routed(split)
        found, expected = (likelihood.response_log_probs(each, [([7, 8, 9, 10], 2)]) for each in (split, whole))
    assert torch.equal(found, expected)


def test_an_error_that_costs_the_fast_decoder_is_named(capsys):
    def refuse(module, args, kwargs):
        if "logits_to_keep" in kwargs:
            raise RuntimeError("indices should be on the same device")

    network = Network(tiny.model().eval())
    network.module.register_forward_pre_hook(refuse, with_kwargs=True)
    with torch.no_grad():
        assert not decoders.can_be_routed(network)
    assert "fails on it (RuntimeError: indices should be on the same device)" in capsys.readouterr().out
