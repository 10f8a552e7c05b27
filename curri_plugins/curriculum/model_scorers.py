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
from curri_plugins.models.generation.draw import Decoding, fit_to_context
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.loading import OffloadedModel
from curri_plugins.models.network import Network
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Sample, ScoringContext
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.sampling.generators import Local


class CompletionSampler:
    """Samples the completions that a scorer needs, with the scorer's generator and decoding options."""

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
        """Return a cache key for the sampling options and `others`, or None if any part has no key."""
        parts = [self._options, self._generator.cache_key() if self._generator else "local", *others]
        return None if any(part is None for part in parts) else parts

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[list[Sample]]:
        """Return each row's samples. Failed server requests, which are truncated and empty, are left out."""
        generator = self._generator.instance if self._generator else None
        groups = context.generate(rows, **self._options, generator=generator)
        return [
            [sample for sample in group if sample.text or sample.log_probs or not sample.truncated] for group in groups
        ]


class _PerplexityScorer:
    """Base class of the scorers that measure how much the perplexities of sampled completions vary."""

    version = 1
    columns = ("prompt",)
    optional_columns = PROMPT_COLUMNS

    def __init__(
        self, sampling: CompletionSampler, count_end_token: bool, scoring_models: Sequence[OffloadedModel]
    ) -> None:
        self._sampling = sampling
        self._count_end_token = count_end_token
        self._scoring_models = scoring_models
        self.uses_model = sampling.uses_model
        self.sampled_tokens = sampling.tokens
        self.may_abstain = not sampling.uses_model
        self.sampling_backend = sampling.backend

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
        """Return the standard deviation of the perplexities, or None if there are fewer than two completions."""
        if len(scored) < 2:
            return None
        perplexities = []
        for token_log_probs, ends_with_eos in scored:
            # A completion that is only an EOS token keeps it, or it would have no perplexity at all.
            if ends_with_eos and not self._count_end_token and len(token_log_probs) > 1:
                token_log_probs = token_log_probs[:-1]
            perplexities.append(np.exp(-np.mean(token_log_probs)))
        return float(np.std(perplexities, ddof=1))


class PerplexitySpread(_PerplexityScorer):
    """The prompt scorer `perplexity_spread`: the sample standard deviation of its completions' perplexities.

    Args:
        samples: The number of completions to sample from the initial model for each prompt.
        max_new_tokens: The maximum number of tokens in a completion.
        temperature: The sampling temperature.
        top_k: The number of most likely tokens to sample from, or `None` for no limit.
        top_p: The cumulative probability for nucleus sampling, or `None` for no limit.
        count_end_token: Whether the EOS token counts towards the perplexity.
        scoring_model: A Hub name, a folder or a model to compute the perplexities with. By default they come from the
            sampling logits, at no extra cost.
        scoring_tokenizer: The tokenizer of `scoring_model`.
        generator: The generator to sample with.

    Example:
        ```python
        CurriculumCallback(prompt_scorer={"name": "perplexity_spread", "samples": 4})
        ```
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
            CompletionSampler(samples, max_new_tokens, temperature, top_k, top_p, generator),
            count_end_token,
            [] if scoring_model is None else [_load_scoring_model(scoring_model, scoring_tokenizer)],
        )


class Consensus(_PerplexityScorer):
    """The prompt scorer `consensus`: the geometric mean of the perplexity spreads under several models.

    All models score the same completions. Their perplexities are on different scales, but in a geometric mean no
    model's scale affects the order of the prompts. The other arguments are those of `PerplexitySpread`.

    Args:
        scoring_models: Two or more models. Each is a Hub name, a folder, a model, or a tuple (model, tokenizer).

    Example:
        ```python
        CurriculumCallback(prompt_scorer={"name": "consensus", "scoring_models": ["gpt2", "Qwen/Qwen2.5-0.5B"]})
        ```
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
        if not isinstance(scoring_models, list | tuple) or len(scoring_models) < 2:
            raise CurriError("scoring_models must be a list of two or more. For one, use perplexity_spread.")
        super().__init__(
            CompletionSampler(samples, max_new_tokens, temperature, top_k, top_p, generator),
            count_end_token,
            [
                _load_scoring_model(*model) if isinstance(model, list | tuple) else _load_scoring_model(model)
                for model in scoring_models
            ],
        )


class _JudgeScorer:
    """Base class of the scorers that use a judge. Entering the scorer enters the judge."""

    version = 1
    may_abstain = True

    def __init__(self, judge: Any) -> None:
        self._judge = resolve_judge(judge)
        self._entered = ExitStack()

    def __enter__(self) -> Self:
        self._entered.enter_context(self._judge.entered())
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)


class JudgedGap(_JudgeScorer):
    """The pair scorer `judge`: the gap between a judge's rewards for the chosen and the rejected response.

    Args:
        judge: The judge, in any form that `OnlineSamplingCallback` accepts.
        signed: Whether to keep the gap's sign. If so, a pair on which the judge disagrees with the label is harder than
            one that it cannot tell apart.

    Example:
        ```python
        CurriculumCallback(pair_scorer={"name": "judge", "judge": my_reward_function, "signed": True})
        ```
    """

    uses_model = False

    def __init__(self, judge: Any, signed: bool = False) -> None:
        super().__init__(judge)
        self._signed = signed

    def cache_key(self) -> Any:
        key = self._judge.cache_key()
        return None if key is None else [key, self._signed]

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        eos_token = getattr(context.tokenizer, "eos_token", None) or ""

        def completion(row: Row, side: str) -> calls.Completion:
            text = row[side]
            if isinstance(text, str):
                text = text.removesuffix(eos_token)  # TRL appends it to plain text.
            return calls.Completion(text, row.get(f"{side}_ids"))

        groups = [[completion(row, "chosen"), completion(row, "rejected")] for row in rows]
        gaps = [
            None if chosen is None or rejected is None else chosen - rejected
            for chosen, rejected in calls.judge_groups(self._judge, rows, groups, JudgeLog().keywords)
        ]
        return [gap if self._signed or gap is None else abs(gap) for gap in gaps]


class RewardSpread(_JudgeScorer):
    """The prompt scorer `reward_spread`: the sample standard deviation of its completions' rewards.

    The completions are sampled from the initial model. The sampling arguments are those of `PerplexitySpread`.

    Args:
        judge: The judge, in any form that `OnlineSamplingCallback` accepts.

    Example:
        ```python
        CurriculumCallback(prompt_scorer={"name": "reward_spread", "judge": my_reward_function, "samples": 4})
        ```
    """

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
        self._sampling = CompletionSampler(samples, max_new_tokens, temperature, top_k, top_p, generator)
        self.uses_model = self._sampling.uses_model
        self.sampled_tokens = self._sampling.tokens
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
        return [stdev(rewards) if len(rewards) > 1 else None for rewards in scored]


def _load_scoring_model(model: Any, tokenizer: Any = None) -> OffloadedModel:
    return OffloadedModel("scoring_model", AutoModelForCausalLM, model, tokenizer)


def _rescore(scorer: OffloadedModel, row: Row, samples: list[Sample]) -> list[tuple[list[float], bool]]:
    """Return each sample's token log-probabilities under `scorer`, and whether its last token is an EOS token.

    The samples are tokenized again from their text, because the scoring model may have a different tokenizer.
    """
    network = Network(scorer.model)
    chat_tokenizer = scorer.chat_tokenizer
    prompt = chat_tokenizer.encode(row if chat_tokenizer.can_chat else plain_text(row["prompt"]))
    chat = chat_tokenizer.can_chat and is_chat(row)
    prompts = []
    responses = []
    ended = []
    for sample in samples:
        response = chat_tokenizer.encode_sample(sample.text, not sample.truncated, chat)
        kept, token_budget = fit_to_context(prompt, len(response), network.context_length)
        prompts.append(kept)
        responses.append(response[:token_budget])
        ended.append(responses[-1][-1] in chat_tokenizer.end_tokens(chat))
    return list(zip(log_probs(network, prompts, responses), ended, strict=True))
