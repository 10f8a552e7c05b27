"""Chooses `max_new_tokens` for online sampling, from the lengths of the model's own responses."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.base.text import is_chat
from curri_plugins.models.generation.draw import Request
from curri_plugins.models.generation.models import Models, backend_of
from curri_plugins.sampling.online import OnlineConfig

# The highest limit that is chosen automatically, in tokens.
MAX_MEASURED_TOKENS = 4096
# The limits that are tried in turn, so that one response that never ends does not cost a long wait.
_TRIAL_LIMITS = (128, 512, MAX_MEASURED_TOKENS)
# The number of responses that are measured.
_RESPONSES = 32
# The limit is this multiple of the length within which this share of the responses end, since training may lengthen
# them. It is at least `_MIN_LIMIT`.
_HEADROOM = 2
_SHARE_ENDED = 0.9
_MIN_LIMIT = 16
# A base model continues plain text without end. It is taken for one if most responses are longer than the first number,
# and then gets the second as its limit.
_ENDLESS_TOKENS = 512
_ENDLESS_LIMIT = 128


def measure_length_limit(
    models: Models, dataset: Dataset, online: OnlineConfig, max_length: int | None, seed: int
) -> int:
    """Sample responses to some of the prompts, and return a limit that cuts off few. All processes must call this."""
    context = models.length_limit(max_length) or math.inf
    order = stream(seed, "length limit").permutation(len(dataset))
    rows = list(dataset.with_format(None).select(np.resize(order, _RESPONSES)))
    prompts = [ids for row in rows if len(ids := tuple(models.chat_tokenizer.encode(row))) < context]
    if not prompts:
        return _MIN_LIMIT  # Prompts without room are reported when the run loads them.
    rooms = [int(min(context - len(prompt), MAX_MEASURED_TOKENS)) for prompt in prompts]
    is_plain_text = not is_chat(rows[0])
    ranks.notify(f"Sampling {len(prompts)} responses from the initial model, to choose max_new_tokens.")
    for trial_limit in _TRIAL_LIMITS:
        requests = [
            Request(prompt, derive_seed(seed, "length limit", index), min(room, trial_limit), is_chat=not is_plain_text)
            for index, (prompt, room) in enumerate(zip(prompts, rooms, strict=True))
        ]
        lengths = _sample_lengths(models, requests, online)
        typical = np.quantile(lengths, _SHARE_ENDED, method="higher")
        if math.isfinite(typical):
            limit = int(min(max(_HEADROOM * typical, _MIN_LIMIT), max(min(rooms), typical)))
            why_lower = " A higher limit would not fit in the context." if limit < _HEADROOM * typical else ""
            ranks.notify(
                f"max_new_tokens is {limit:,}: {_SHARE_ENDED:.0%} of the model's responses end within "
                f"{typical:,.0f} tokens.{why_lower}"
            )
            return limit
        if is_plain_text and trial_limit >= _ENDLESS_TOKENS and np.isinf(lengths).mean() > 0.5:
            limit = min(_ENDLESS_LIMIT, max(rooms))
            ranks.warn(
                f"Most of the model's responses do not end by themselves, so they are cut off at {limit} tokens. For "
                "a chat model, give the prompts as chats (--chat). For a base model, set max_new_tokens."
            )
            return limit
        if trial_limit >= max(rooms):
            break
    ranks.warn(
        f"{np.isinf(lengths).mean():.0%} of the model's responses are cut off even at {max(rooms):,} tokens, so "
        "max_new_tokens is set to that. To allow longer responses, raise max_length and set max_new_tokens."
    )
    return max(rooms)


def _sample_lengths(models: Models, requests: Sequence[Request], online: OnlineConfig) -> list[float]:
    """Return the length of a response to each request, which is infinite if it was cut off."""
    respond = functools.partial(models.respond, decoding=online.decoding)
    with models.phase(backend_of(online.generator)):
        responses = [each for _, chunk in models.in_chunks(respond, requests, _RESPONSES) for each in chunk]
    return [len(response.token_ids) if response.ended else math.inf for response in responses]
