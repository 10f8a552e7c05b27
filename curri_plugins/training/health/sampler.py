"""Samples for the health checks: the same prompts and random numbers each time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.base.text import Row
from curri_plugins.health import SampleStatistics
from curri_plugins.models.generation.draw import Decoding, Generation, Request, fit
from curri_plugins.plugins.protocols import Source
from curri_plugins.references.drift import Completion
from curri_plugins.settings import HealthSettings
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.start import StartingModel
from curri_plugins.training.setup import Setup

_ROWS_SEEN = 256
_SHARE_OF_RUN = 1 / 400
"""What a check may sample, of the tokens that the run trains on."""
_MIN_TOKENS, _MAX_TOKENS = 24, 256
_TEXT_PROMPT = 32  # Tokens.


@dataclass(frozen=True)
class Samples:
    statistics: SampleStatistics
    texts: list[str]
    completions: list[Completion]
    kl: float | None = None
    """To the initial model, in nats per token."""

    def record(self) -> files.Record:
        return {"kl": self.kl, **vars(self.statistics), "samples": self.texts}


class Sampler:
    def __init__(self, config: RunConfig, setup: Setup, start: StartingModel, size: Sequence[int] | None) -> None:
        """`size` is that of the run which is resumed."""
        self._settings = config.health or HealthSettings()
        self._setup, self._start, self._backend = setup, start, config.health_backend
        rows = self._draw_rows()
        self._limit = min(filter(None, (setup.max_length, start.models.context_length)), default=None)
        self.size = list(size or self._choose_size(config, rows))
        """The number of prompts, and the most tokens of a response."""
        distinct = list({tuple(row["prompt_ids"] or setup.chat_tokenizer.encode("")): row for row in rows}.items())
        chosen = [distinct[number % len(distinct)] for number in range(self.size[0])]
        self.prompts = [row.get("prompt") or setup.chat_tokenizer.decode(ids) for ids, row in chosen]
        self.requests = [self._request(ids, number) for number, (ids, _) in enumerate(chosen)]
        responses = [row["chosen_ids"] for _, row in chosen]
        cut = [ids[: request.max_new_tokens] for ids, request in zip(responses, self.requests, strict=True)]
        ended = [len(part) == len(ids) for part, ids in zip(cut, responses, strict=True)]
        self.data = SampleStatistics.of(cut, ended) if any(responses) and not config.samples else None
        """Of the data's own responses to the same prompts."""

    def sample(self, *sources: Source) -> list[Samples]:
        """Sample from all sources in one batch."""
        models, count = self._start.models, len(self.requests)

        def work(share: Sequence[Request]) -> list[Generation]:
            return models.respond(share, Decoding())

        requests = [replace(request, source=source) for source in sources for request in self.requests]
        with self._start.at_hand(self._backend):
            responses = [response for _, chunk in models.in_chunks(work, requests, 256) for response in chunk]
        return [self._describe(responses[start : start + count]) for start in range(0, len(responses), count)]

    def _draw_rows(self) -> list[Row]:
        setup = self._setup
        if setup.seen_prompts:
            return [{"prompt_ids": ids, "chosen_ids": []} for ids in setup.seen_prompts]
        drawn = stream(setup.args.seed, "health").permutation(len(setup.dataset))
        count = max(_ROWS_SEEN, 2 * (self._settings.num_prompts or 0))
        return [_tokenized(row, setup) for row in setup.dataset.with_format(None).select(drawn[:count])]

    def _describe(self, responses: Sequence[Generation]) -> Samples:
        ids = [response.token_ids for response in responses]
        return Samples(
            SampleStatistics.of(ids, [response.ended for response in responses]),
            [self._setup.chat_tokenizer.decode(each, self._setup.is_chat) for each in ids],
            [Completion(request.prompt, tokens) for request, tokens in zip(self.requests, ids, strict=True)],
        )

    def _request(self, prompt: Sequence[int], number: int) -> Request:
        kept, new_tokens = fit(prompt, self.size[1], self._limit)
        seed = derive_seed(self._setup.args.seed, "health", number)
        return Request(tuple(kept), seed, new_tokens, is_chat=self._setup.is_chat)

    def _choose_size(self, config: RunConfig, rows: Sequence[Any]) -> tuple[int, int]:
        """16 prompts, with the length limit of a run that samples.

        On offline data, the limit is twice the length of the data's responses, and a short run gets less of both.
        """
        timeline, response = self._setup.timeline, chosen_length(config, self._setup)
        if config.samples:
            return self._settings.num_prompts or 16, self._settings.max_new_tokens or int(min(response, _MAX_TOKENS))
        row_tokens = fmean(len(row["prompt_ids"]) for row in rows) + 2 * response
        budget = _SHARE_OF_RUN * timeline.max_steps * timeline.step_rows * row_tokens
        count = self._settings.num_prompts or (16 if budget >= 16 * _MIN_TOKENS else 8)
        tokens = max(_MIN_TOKENS, round(min(2 * response, budget / count, _MAX_TOKENS)))
        return count, self._settings.max_new_tokens or tokens


def chosen_length(config: RunConfig, setup: Setup) -> float:
    """In tokens, on average. Where they cannot be counted, the most that they can be."""
    limit = setup.max_length or float("inf")
    if config.online:
        return min(config.online.max_new_tokens, limit)
    if setup.trainer_samples or setup.has_images:
        return min(getattr(setup.args, "max_completion_length", None) or _MAX_TOKENS, limit)
    spread = range(0, len(setup.dataset), max(1, len(setup.dataset) // _ROWS_SEEN))
    rows = (_tokenized(row, setup) for row in setup.dataset.with_format(None).select(spread))
    return fmean(max(1, min(len(row["chosen_ids"]), limit - len(row["prompt_ids"]))) for row in rows)


def _tokenized(row: Row, setup: Setup) -> Row:
    """With `prompt_ids` and `chosen_ids`, whatever the trainer. Of plain text, the beginning is the prompt."""
    if "prompt_ids" in row:
        return {"chosen_ids": row.get("completion_ids", [])} | dict(row)
    whole = row.get("input_ids") or []
    if row.get("prompt") is not None:
        prompt = setup.chat_tokenizer.encode(row)
    elif not (prompt := whole[: min(_TEXT_PROMPT, -(-len(whole) // 2))]):
        raise CurriError(f"The health checks need a prompt or input_ids, and the rows have only {list(row)}.")
    return dict(row) | {"prompt_ids": prompt, "chosen_ids": whole[len(prompt) :]}
