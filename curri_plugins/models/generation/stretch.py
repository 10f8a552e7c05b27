"""Tokens that are drawn for one set of rows without a word to the host."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from curri_plugins.models.generation.draw import Decoding, draw, exact_kl
from curri_plugins.models.generation.rows import Generation
from curri_plugins.models.network import Diverged


class Stretch:
    """A row that ends on the way is decoded on to the stretch's end, and those tokens are thrown away."""

    def __init__(
        self, rows: Mapping[int, Sequence[Generation]], most: int, decoding: Decoding, device: torch.device
    ) -> None:
        """`rows` are those of each model that has any, by its index in a `Source`, in the order of its logits."""
        self._rows = list(dict.fromkeys(row for own in rows.values() for row in own))
        self.length = min(most, *(row.request.max_new_tokens - len(row.token_ids) for row in self._rows))
        self._decoding, self._device = decoding, device
        numbers, first = {row: number for number, row in enumerate(self._rows)}, next(iter(rows))
        self._indices = {m: torch.tensor([numbers[row] for row in own], device=device) for m, own in rows.items()}
        is_plain = len(rows[first]) == len(numbers) and all(row.request.source == (1 - first, first) for row in numbers)
        weights = {} if is_plain else {m: [[float(row.request.source[m])] for row in own] for m, own in rows.items()}
        self._weights = {model: torch.tensor(values, device=device) for model, values in weights.items()}
        uniforms = np.stack([row.uniforms[len(row.token_ids) :][: self.length] for row in self._rows], 1)
        self._uniforms = iter(torch.tensor(uniforms, dtype=torch.float32, device=device))
        self._drawn: list[Tensor] = []

    def draw(self, logits: Mapping[int, Tensor], measure_kl: bool) -> dict[int, Tensor]:
        """One token for every row. Returns each model's rows' tokens."""
        logits = {model: values.to(self._device, torch.float32) for model, values in logits.items()}
        mixed = next(iter(logits.values()))
        if self._weights:
            mixed = mixed.new_zeros(len(self._rows), mixed.shape[1])
            for model, values in logits.items():
                mixed.index_add_(0, self._indices[model], self._weights[model] * values)
        tokens, log_probs = draw(mixed, next(self._uniforms), self._decoding)
        kl = [exact_kl(logits[0], logits[1][self._indices[1].argsort()])] if measure_kl else []
        self._drawn.append(torch.stack([tokens.float(), log_probs, *kl], 1))  # Exact for 16 million tokens.
        return {model: tokens[indices] for model, indices in self._indices.items()}

    def deliver(self, end_tokens: Mapping[bool, Collection[int]]) -> None:
        for row, drawn in zip(self._rows, torch.stack(self._drawn, 1).tolist(), strict=True):
            for token, log_prob, *kl in drawn:
                if math.isnan(log_prob):
                    raise Diverged
                row.token_ids.append(int(token))
                row.log_probs.append(log_prob)
                row.kl += kl
                row.ended = row.token_ids[-1] in end_tokens[row.request.is_chat]
                if row.ended:
                    break
