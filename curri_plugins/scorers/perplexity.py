"""Prompt complexity as 2D-Curri-DPO (arXiv 2504.07856) defines it."""

import dataclasses
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np
from transformers import AutoModelForCausalLM

from curri_plugins.errors import CurriError, check_count
from curri_plugins.generation.draw import Decoding
from curri_plugins.generation.likelihood import log_probs
from curri_plugins.generation.loading import Guest
from curri_plugins.generation.network import Network
from curri_plugins.generation.rows import fit
from curri_plugins.generation.text import PROMPT_COLUMNS, Codec, plain_text
from curri_plugins.plugins.protocols import Row, Sample, ScoringContext
from curri_plugins.weights.fingerprint import fingerprint


class PerplexitySpread:
    """The sample standard deviation of the perplexities of `samples` responses from the starting model.

    Perplexities come free from the sampling logits, unless a `scoring_model` (a name, a folder or a model) is given.
    """

    version = 1
    columns = ("prompt",)
    optional_columns = PROMPT_COLUMNS

    def __init__(
        self,
        samples: int = 10,
        max_new_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        count_end_token: bool = True,
        scoring_model: Any = None,
        scoring_tokenizer: Any = None,
    ) -> None:
        check_count("samples", samples, least=2)
        check_count("max_new_tokens", max_new_tokens)
        decoding = dataclasses.asdict(Decoding(temperature, top_k, top_p))
        self._sampling = {"samples": samples, "max_new_tokens": max_new_tokens, **decoding}
        self._count_end_token = count_end_token
        self._guest: Guest | None = None
        if scoring_model is not None:
            self._guest = Guest("scoring_model", AutoModelForCausalLM, scoring_model, scoring_tokenizer)
        elif scoring_tokenizer is not None:
            raise CurriError("scoring_tokenizer is the tokenizer of scoring_model. Give both, or neither.")

    def cache_key(self) -> Any:
        guest = self._guest and [fingerprint(self._guest.model), self._codec(self._guest).fingerprint()]
        return [self._sampling, self._count_end_token, guest]

    def __enter__(self) -> Self:
        if self._guest:
            self._guest.arrive()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._guest:
            self._guest.leave()

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        groups = context.generate(rows, **self._sampling)
        return [self._spread(row, samples) for row, samples in zip(rows, groups, strict=True)]

    def _spread(self, row: Row, samples: list[Sample]) -> float:
        if self._guest:
            scored = self._rescore(self._guest, row, samples)
        else:
            scored = [(sample.log_probs, not sample.truncated) for sample in samples]
        # A response that is only an end token keeps it, or it would have no perplexity at all.
        counted = [
            (values[:-1] or values) if ended and not self._count_end_token else values for values, ended in scored
        ]
        return float(np.std([np.exp(-np.mean(values)) for values in counted], ddof=1))

    def _rescore(self, guest: Guest, row: Row, samples: list[Sample]) -> list[tuple[list[float], bool]]:
        """Through text, since the tokenizers may differ. Gives log-probabilities, and whether an end token is last."""
        network, codec = Network(guest.model), self._codec(guest)
        has_template = codec.tokenizer.chat_template is not None
        prompt = codec.encode(row if has_template else plain_text(row["prompt"]))
        prompts, responses, ended = [], [], []
        for sample in samples:
            response = codec.tokenizer(sample.text, add_special_tokens=False, split_special_tokens=True).input_ids
            ends = not sample.truncated or not response
            response += [codec.tokenizer.eos_token_id] * ends
            kept, room = fit(prompt, len(response), network.context_length)
            prompts.append(kept)
            responses.append(response[:room])
            ended.append(ends and room == len(response))
        return list(zip(log_probs(network, prompts, responses), ended, strict=True))

    @staticmethod
    def _codec(guest: Guest) -> Codec:
        return Codec(guest.tokenizer, guest.model)
