"""The services that a scorer is handed."""

from collections import Counter
from collections.abc import Callable, Sequence

from curri_plugins.base.checks import Count, checked
from curri_plugins.base.seeds import derive_seed
from curri_plugins.base.text import PROMPT_COLUMNS, Row, Text, as_row, is_chat
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models
from curri_plugins.models.generation.rows import Request, fit
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import (
    POLICY,
    GenerationContext,
    GenerationRequest,
    Generator,
    Sample,
    ScoringContext,
)
from curri_plugins.plugins.resolve import resolve


class Services:
    def __init__(self, models: Callable[[], Models], chat_tokenizer: Callable[[], ChatTokenizer], seed: int) -> None:
        """Both are fetched only if a scorer uses them, so that reading a column works for any trainer."""
        self.models, self.chat_tokenizer, self.seed = models, chat_tokenizer, seed
        self.warning_counts: Counter[str] = Counter()
        """What the user should hear of, counted."""

    def context(self, tokenizer: object) -> ScoringContext:
        return ScoringContext(tokenizer, self.seed, self.encode, self.generate, self.log_probs)

    def encode(self, prompt: Text | Row) -> list[int]:
        return self.chat_tokenizer().encode(prompt)

    @checked
    def generate(
        self,
        prompts: Sequence[Text | Row],
        *,
        samples: Count = 1,
        max_new_tokens: Count = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Generator | None = None,
    ) -> list[list[Sample]]:
        decoding, requests = Decoding(temperature, top_k, top_p), []
        for row in map(as_row, prompts):
            # Another generator may have no tokenizer of ours to go by.
            ids = None if generator else self.encode(row)
            seed = derive_seed(self.seed, ids or [row.get(column) for column in PROMPT_COLUMNS])
            requests += [
                GenerationRequest(row, derive_seed(seed, number), max_new_tokens, POLICY, ids)
                for number in range(samples)
            ]

        def sample_locally(some: Sequence[GenerationRequest]) -> list[Sample]:
            return self.models().sample([self._fitted(request) for request in some], decoding)

        if generator:
            context = GenerationContext(temperature, top_k, top_p, sample_locally)
            drawn = calls.generate(resolve("generator", generator), requests, context)
        else:
            drawn = sample_locally(requests)
        groups = [drawn[start : start + samples] for start in range(0, len(drawn), samples)]
        self.warning_counts["empty responses"] += sum(not sample.text for sample in drawn)
        self.warning_counts["prompts whose samples were all the same"] += sum(
            samples > 1 and len({(sample.text, *sample.token_ids) for sample in group}) == 1 for group in groups
        )
        return groups

    def log_probs(self, prompts: Sequence[Text | Row], responses: Sequence[Text]) -> list[list[float]]:
        prompt_ids, response_ids = [], []
        for text, answer in zip(prompts, responses, strict=True):
            prompt, (response,) = self.chat_tokenizer().encode_responses(text, [answer])
            kept, token_budget = self._fit(prompt, len(response))
            prompt_ids.append(kept)
            response_ids.append(response[:token_budget])
        return likelihood.log_probs(self.models().policy, prompt_ids, response_ids)

    def _fitted(self, request: GenerationRequest) -> Request:
        kept, token_budget = self._fit(request.prompt_ids or self.encode(request.row), request.max_new_tokens)
        return Request(tuple(kept), request.seed, token_budget, is_chat=is_chat(request.row))

    def _fit(self, prompt: Sequence[int], new_tokens: int) -> tuple[Sequence[int], int]:
        context = self.models().context_length
        kept, token_budget = fit(prompt, new_tokens, context)
        is_cut = len(kept) < len(prompt) or token_budget < new_tokens
        self.warning_counts[f"sequences cut to fit the model's context of {context} tokens"] += is_cut
        return kept, token_budget
