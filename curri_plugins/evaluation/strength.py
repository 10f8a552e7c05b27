"""The models between a trained one and its start."""

import copy
import os
from collections.abc import Collection, Iterator
from typing import Annotated, Any

from pydantic import Field

from curri_plugins.base.checks import Moderate
from curri_plugins.base.errors import CurriError
from curri_plugins.evaluation import origins
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, merging

Strengths = Annotated[list[Moderate] | tuple[Moderate, ...], Field(max_length=100)]


def check_ends(model: Any, baseline: Any, reference: Any) -> None:
    if not isinstance(model, str | os.PathLike):
        raise CurriError("strengths would change the weights of your model. Save it, and pass its folder.")
    try:
        start = origins.starting_model(model) if reference is None else reference
    except origins.UnknownStart:
        start = None
    if start is not None and not origins.is_same_model(start, baseline):
        raise CurriError(f"strengths lie between the model and its start, so the baseline must be {start}.")


def along_the_way(trained: Models, start: Models, strengths: Collection[float]) -> Iterator[tuple[float, Models]]:
    """Each takes the place of the one before, and the first that of `trained`."""
    model, origin, current = merging.merged(trained.policy.module), start.policy.module, 1.0
    if adapters.is_peft(origin):
        origin = merging.merged(copy.deepcopy(origin))
    for strength in sorted(strengths, reverse=True):  # So that no rounding is magnified.
        merging.scale_update(model, origin, strength / current)
        current = strength
        yield strength, Models(Network(model), None, trained.chat_tokenizer)
