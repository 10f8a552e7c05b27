"""What is decided by a device that the tests may not have."""

from types import SimpleNamespace

import pytest

from curri_plugins import CurriError
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import models
from curri_plugins.models.network import Network
from tests import tiny


def test_offloaded_weights_are_gathered_only_if_the_device_has_room(monkeypatch):
    def phase(free):
        monkeypatch.setattr(models.memory, "free", lambda device: free if device.type == "cuda" else 10**12)
        with models.Models(Network(tiny.model().cpu()), None, ChatTokenizer(tiny.tokenizer())).phase():
            pass

    class Device(str):
        type = "cuda"

    monkeypatch.setattr(models, "PartialState", lambda: SimpleNamespace(device=Device("cuda:0")))
    monkeypatch.setattr(models.sharding, "is_sharded", lambda module: True)
    with pytest.raises(CurriError, match="offloaded, and cannot be gathered"):
        phase(free=1000)
    phase(free=10**9)
