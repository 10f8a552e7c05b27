"""Scorers that sample from a language model or ask a judge."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import stdev
from typing import Any, Self

import numpy as np
from transformers import AutoModelForCausalLM

from curri_plugins.base.checks import Count, Several, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import PROMPT_COLUMNS, Row, as_completion, is_chat, plain_text
from curri_plugins.judges.resolve import JudgeLog, resolve_judge
from curri_plugins.models.generation import models
from curri_plugins.models.generation.draw import Decoding, fit
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.loading import OffloadedModel
from curri_plugins.models.network import Network
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Sample, ScoringContext
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.sampling.generators import Local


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
        self.backend = models.backend_of(plugin)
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


class _Spread:
    version = 1
    columns = ("prompt",)
    optional_columns = PROMPT_COLUMNS

    def __init__(self, sampling: Sampling, count_end_token: bool, scoring_models: Sequence[OffloadedModel]) -> None:
        self._sampling, self._count_end_token, self._scoring_models = sampling, count_end_token, scoring_models
        self.uses_model, self.sampled_tokens = sampling.uses_model, sampling.tokens
        self.may_abstain, self.sampling_backend = not sampling.uses_model, sampling.backend

    def cache_key(self) -> Any:
        models = [[fingerprint(each.model), each.chat_tokenizer.fingerprint()] for each in self._scoring_models]
        return self._sampling.cache_key(self._count_end_token, models)

    def __enter__(self) -> Self:
        for scorer in self._scoring_models:
            scorer.load()
        return self

    def __exit__(self, *error: Any) -> None:
        for scorer in self._scoring_models:
            scorer.offload()

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        return [self._spread(row, samples) for row, samples in zip(rows, self._sampling(rows, context), strict=True)]

    def _spread(self, row: Row, samples: list[Sample]) -> float | None:
        if not self._scoring_models or len(samples) < 2:
            # A server may report no token at all for a response that ends at once.
            return self._deviation([(sample.log_probs, not sample.truncated) for sample in samples if sample.log_probs])
        spreads = [self._deviation(_rescore(scorer, row, samples)) for scorer in self._scoring_models]
        return float(np.prod(np.array(spreads) ** (1 / len(spreads))))

    def _deviation(self, scored: list[tuple[list[float], bool]]) -> float | None:
        # A response that is only an end token keeps it, or it would have no perplexity at all.
        counted = [
            (values[:-1] or values) if ended and not self._count_end_token else values for values, ended in scored
        ]
        return float(np.std([np.exp(-np.mean(values)) for values in counted], ddof=1)) if counted[1:] else None


class PerplexitySpread(_Spread):
    """The sample standard deviation of the perplexities of `samples` responses from the starting model.

    Perplexities come free from the sampling logits, unless a `scoring_model` (a name, a folder or a model) is given.
    """

    saved_as = "prompt_complexity"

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
        generator: Spec = "local",
    ) -> None:
        if scoring_model is None and scoring_tokenizer is not None:
            raise CurriError("scoring_tokenizer is the tokenizer of scoring_model. Give both, or neither.")
        super().__init__(
            Sampling(samples, max_new_tokens, temperature, top_k, top_p, generator),
            count_end_token,
            [] if scoring_model is None else [_load(scoring_model, scoring_tokenizer)],
        )


class Consensus(_Spread):
    """The geometric mean of the perplexity spreads of the same responses under several `scoring_models`.

    Perplexities of two models are on different scales. In a geometric mean, no model's scale affects the order.
    """

    def __init__(
        self,
        scoring_models: Sequence[Any],
        samples: int = 10,
        max_new_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        count_end_token: bool = True,
        generator: Spec = "local",
    ) -> None:
        """Each scoring model is a name, a folder, a model, or a pair of a model and its tokenizer."""
        if not isinstance(scoring_models, list | tuple) or len(scoring_models) < 2:
            raise CurriError("scoring_models must be a list of two or more. For one, use perplexity_spread.")
        super().__init__(
            Sampling(samples, max_new_tokens, temperature, top_k, top_p, generator),
            count_end_token,
            [_load(*model) if isinstance(model, list | tuple) else _load(model) for model in scoring_models],
        )


def _load(model: Any, tokenizer: Any = None) -> OffloadedModel:
    return OffloadedModel("scoring_model", AutoModelForCausalLM, model, tokenizer)


def _rescore(scorer: OffloadedModel, row: Row, samples: list[Sample]) -> list[tuple[list[float], bool]]:
    """Through text, since the tokenizers may differ. Gives log-probabilities, and whether an end token is last."""
    network, chat_tokenizer = Network(scorer.model), scorer.chat_tokenizer
    prompt, chat = (
        chat_tokenizer.encode(row if chat_tokenizer.can_chat else plain_text(row["prompt"])),
        chat_tokenizer.can_chat and is_chat(row),
    )
    prompts, responses, ended = [], [], []
    for sample in samples:
        response = chat_tokenizer.encode_sample(sample.text, not sample.truncated, chat)
        kept, token_budget = fit(prompt, len(response), network.context_length)
        prompts.append(kept)
        responses.append(response[:token_budget])
        ended.append(responses[-1][-1] in chat_tokenizer.end_tokens(chat))
    return list(zip(log_probs(network, prompts, responses), ended, strict=True))


class _Judged:
    version = 1
    may_abstain = True

    def __init__(self, judge: Any) -> None:
        self._judge, self._entered = resolve_judge(judge), ExitStack()

    def __enter__(self) -> Self:
        self._entered.enter_context(self._judge.entered())
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)


class JudgedGap(_Judged):
    """The gap between a judge's rewards for the two responses.

    With `signed`, a pair on which the judge disagrees with the label is harder than one that it cannot tell apart.
    """

    uses_model = False

    def __init__(self, judge: Any, signed: bool = False) -> None:
        super().__init__(judge)
        self._signed = signed

    def cache_key(self) -> Any:
        return (key := self._judge.cache_key()) and [key, self._signed]

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        end = getattr(context.tokenizer, "eos_token", None) or ""  # TRL has added it to plain text.
        groups = [
            [
                calls.Completion(
                    text.removesuffix(end) if isinstance(text := row[side], str) else text, row.get(f"{side}_ids")
                )
                for side in ("chosen", "rejected")
            ]
            for row in rows
        ]
        gaps = [
            None if a is None or b is None else a - b
            for a, b in calls.judge_groups(self._judge, rows, groups, JudgeLog().keywords)
        ]
        return [gap if self._signed or gap is None else abs(gap) for gap in gaps]


class RewardSpread(_Judged):
    """The sample standard deviation of a judge's rewards for `samples` responses from the starting model."""

    def __init__(
        self,
        judge: Any,
        samples: int = 10,
        max_new_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Spec = "local",
    ) -> None:
        self._sampling = Sampling(samples, max_new_tokens, temperature, top_k, top_p, generator)
        self.uses_model, self.sampled_tokens = self._sampling.uses_model, self._sampling.tokens
        self.sampling_backend = self._sampling.backend
        super().__init__(judge)

    def cache_key(self) -> Any:
        return self._sampling.cache_key(self._judge.cache_key())

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        groups = [
            [
                calls.Completion(as_completion(sample.text, row["prompt"]), sample.token_ids, sample.answer)
                for sample in samples
            ]
            for row, samples in zip(rows, self._sampling(rows, context), strict=True)
        ]
        scored = [
            [reward for reward in rewards if reward is not None]
            for rewards in calls.judge_groups(self._judge, rows, groups, JudgeLog().keywords)
        ]
        return [stdev(rewards) if rewards[1:] else None for rewards in scored]
