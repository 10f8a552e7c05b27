"""Making one set of plain weights out of two: a model and its adapter, or a trained model and its start."""

from typing import Any

import torch

from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters


def check_can_merge(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        raise CurriError(f"{model.name_or_path} is stored quantised, and merging into it would lose what was learnt.")
    if adapters.is_peft(model) and model.active_peft_config.is_prompt_learning:
        raise CurriError("A prompt-learning adapter cannot be merged into a model's weights. Keep it as an adapter.")


def merged(adapted: Any) -> Any:
    """With its adapter, if it has one, in its weights. The head and the embeddings stay tied only if they are equal."""
    if not adapters.is_peft(adapted):
        return adapted
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    head = adapted.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    if was_tied:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False  # Or PEFT warns that the merge has untied them.
    model = adapted.merge_and_unload(safe_merge=True)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        head.weight = embeddings.weight if is_tied else head.weight
    return model


@torch.no_grad()
def scale_update(model: Any, start: Any, strength: float) -> None:
    """model ← start + strength · (model − start), as in WARP (arXiv 2406.16768). Neither has an adapter.

    The embeddings of tokens that were added in training have no start, and stay.
    """
    starting = start.state_dict()
    for name, parameter in model.named_parameters():
        if name not in starting or starting[name].shape[1:] != parameter.shape[1:]:
            raise CurriError(f"The model did not begin from {start.name_or_path}: they differ in the shape of {name}.")
        shared = slice(min(len(parameter), len(starting[name]))) if parameter.ndim else ...
        parameter[shared] = torch.lerp(starting[name][shared].to(parameter), parameter[shared], strength)
