"""The decoder for models that cannot be routed (ALiBi, recurrent layers): left padding and the model's own cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from curri_plugins.base.errors import CurriError
from curri_plugins.models.generation.rows import Generation
from curri_plugins.models.network import Network

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class PlainDecoder:
    refills = shares_prompts = False

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if network.takes(name)), "past_key_values")
        self._cache: Any = None
        self._mask = torch.empty(0)
        self.rows: list[Generation] = []

    @property
    def tokens_held(self) -> int:
        return len(self.rows) * max((row.request.width for row in self.rows), default=0)

    def admit(self, rows: Sequence[Generation]) -> Tensor:
        prompts = list(dict.fromkeys(row.request.prompt for row in rows))
        width = max(map(len, prompts))
        padded = [(-1,) * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=self._network.device)
        self._mask, self._cache, self.rows = (tokens >= 0).long(), None, list(rows)
        logits = self._forward(tokens.clamp(min=0))
        prompt_of_row = [prompts.index(row.request.prompt) for row in rows]
        self._select(prompt_of_row)
        return logits[prompt_of_row]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._forward(tokens.to(self._network.device)[:, None])

    def release_finished(self) -> None:
        live = [slot for slot, row in enumerate(self.rows) if not row.finished]
        if 0 < len(live) < len(self.rows):
            self._select(live)
        self.rows = [self.rows[slot] for slot in live]

    def _select(self, slots: list[int]) -> None:
        self._mask = self._mask[slots]
        self._cache.reorder_cache(torch.tensor(slots, device=self._mask.device))

    def _forward(self, tokens: Tensor) -> Tensor:
        # A purely recurrent model masks its inputs, where attention masks all that it has seen.
        mask = self._mask[:, -tokens.shape[1] :] if self._cache_argument == "cache_params" else self._mask
        optional = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :], "logits_to_keep": 1}
        inputs: dict[str, Any] = {name: value for name, value in optional.items() if self._network.takes(name)}
        inputs[self._cache_argument] = self._cache
        outputs = self._network(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self._cache = next((outputs[name] for name in _CACHE_ARGUMENTS if name in outputs), None)
        if not hasattr(self._cache, "reorder_cache"):
            raise CurriError(
                f"We cannot sample from {type(self._network.base).__name__}: it returns no cache that can be "
                "reordered. Use a causal language model, or plugins that do not sample, such as prompt_scorer='length'."
            )
        return outputs.logits[:, -1]
