"""What the prompt scorers that sample responses have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from curri_plugins.base.checks import Count, Several, checked
from curri_plugins.base.text import Row
from curri_plugins.models.generation import backend
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.plugins.protocols import Sample, ScoringContext
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.sampling.generators.local import Local


class Sampling:
    @checked
    def __init__(
        self,
        samples: Several,
        max_new_tokens: Count,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        generator: Spec,
    ) -> None:
        decoding = dataclasses.asdict(Decoding(temperature, top_k, top_p))
        self._options: dict[str, Any] = {"samples": samples, "max_new_tokens": max_new_tokens, **decoding}
        self.tokens = samples * max_new_tokens
        plugin = resolve("generator", generator)
        self._generator = None if isinstance(plugin.instance, Local) else plugin
        self.backend = backend.of(plugin)
        self.uses_model: bool = plugin.traits.uses_model is not False

    def cache_key(self, *others: Any) -> Any:
        """None if any part of it is unknown."""
        parts = [self._options, self._generator.cache_key() if self._generator else "local", *others]
        return None if any(part is None for part in parts) else parts

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[list[Sample]]:
        """Without the samples that a server failed to give: those that are cut off before their first token."""
        generator = self._generator.instance if self._generator else None
        groups = context.generate(rows, **self._options, generator=generator)
        return [[s for s in group if s.text or s.log_probs or not s.truncated] for group in groups]
