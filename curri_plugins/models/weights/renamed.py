"""transformers saves some models, such as LLaVA, under older names, which its trainer skips when it resumes."""

import copy
from pathlib import Path
from typing import Any

from safetensors import safe_open

from curri_plugins.models.weights import adapters, sharding


def restore(model: Any, checkpoint: Path) -> None:
    """Load the weights that the trainer passed over. FSDP and DeepSpeed have files of their own, as have adapters."""
    if adapters.is_peft(model) or sharding.is_sharded(model) or not hasattr(model, "from_pretrained"):
        return
    stored = set[str]()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if stored - model.state_dict().keys():
        with sharding.loading_whole():
            whole = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
        model.load_state_dict(whole.state_dict())
