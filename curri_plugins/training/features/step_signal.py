"""Reads what a step trains on out of the trainer's batches: how strong its signal is, and its completions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.references.drift import Completion
from curri_plugins.training.loss.collating import TARGETS

Batch = Mapping[str, Any]

# A measurement takes this share of the step's trained tokens, within these bounds.
_SHARE = 0.25
_MIN_TOKENS = 64
_MAX_TOKENS = 1024
# Longer completions are cut, so that a measurement sees several of them.
_MAX_COMPLETION_TOKENS = 256
# The approximate limit on the number of tokens in one measurement, counting both prompts and completions.
_MAX_TOKENS_READ = 8192
# Tied rewards leave advantages of rounding size. Rows below this share of the step's largest count as tied.
_MIN_SHARE_OF_SIGNAL = 0.02


def largest_signal(batches: Sequence[Batch]) -> float:
    """Return the largest signal of any row of the step, over all processes."""
    own = max((float(_row_signals(batch).max()) for batch in batches), default=0.0)
    return max(ranks.gather(own))


def draw_completions(batches: Sequence[Batch], step_signal: float, rng: np.random.Generator) -> list[Completion]:
    """Draw some of the completions that have a signal. The draw does not depend on how processes divide the step."""
    own = {each for batch in batches for each in _completions(batch, _MIN_SHARE_OF_SIGNAL * step_signal)}
    found = sorted(set().union(*ranks.gather(own)))
    wanted = np.clip(_SHARE * sum(len(each.tokens) for each in found), _MIN_TOKENS, _MAX_TOKENS)
    drawn: list[Completion] = []
    tokens = tokens_read = 0
    for index in rng.permutation(len(found)):
        if tokens >= wanted or tokens_read >= _MAX_TOKENS_READ:
            break
        completion = found[index]
        drawn.append(completion)
        tokens += len(completion.tokens)
        tokens_read += len(completion.prompt) + len(completion.tokens)
    return drawn


def _row_signals(batch: Batch) -> Tensor:
    """Return each row's absolute advantage, or 1 where the loss has none. A row that teaches nothing gets 0."""
    has_tokens = _layout(batch)[2].any(1).cpu()
    if "advantages" in batch:
        advantages = batch["advantages"].float().cpu().reshape(len(has_tokens), -1)
        return advantages.nan_to_num(0, 0, 0).abs().amax(1) * has_tokens
    for group in batch[TARGETS].groups if TARGETS in batch else ():
        if len(set(group.rewards)) < 2:
            has_tokens[list(group.sequences)] = False
    return has_tokens.float()


def _completions(batch: Batch, min_signal: float) -> Iterator[Completion]:
    """Yield each sequence's first stretch of trained tokens, with all that comes before as its prompt."""
    token_ids, is_token, is_trained = (part.cpu().numpy() for part in _layout(batch))
    for row in np.flatnonzero(_row_signals(batch).numpy() > min_signal):
        columns = np.flatnonzero(is_token[row])
        # With `padding_free`, a row holds several sequences, and each starts again at position 0.
        positions = batch["position_ids"][row].cpu().numpy()[columns] if "position_ids" in batch else columns
        for sequence in np.split(columns, np.flatnonzero(positions == 0)[1:]):
            trained = np.flatnonzero(is_trained[row, sequence[1:]]) + 1
            unbroken = trained[trained - np.arange(len(trained)) == trained[:1]][:_MAX_COMPLETION_TOKENS]
            if len(unbroken):
                ids = token_ids[row, sequence]
                yield Completion(tuple(ids[: unbroken[0]].tolist()), tuple(ids[unbroken].tolist()))


def _layout(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the token ids, which of them are no padding, and which are trained on. Each is (rows, tokens)."""
    if "completion_ids" in batch:  # GRPO and RLOO.
        prompt_mask, completion_mask = batch["prompt_mask"].bool(), batch["completion_mask"].bool()
        is_own = completion_mask & batch["tool_mask"].bool() if "tool_mask" in batch else completion_mask
        return (
            torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
            torch.cat([prompt_mask, completion_mask], 1),
            torch.cat([torch.zeros_like(prompt_mask), is_own], 1),
        )
    prefix = "completion_" if "completion_input_ids" in batch else ""  # KTO, in early releases of TRL.
    token_ids, labels = batch.get(f"{prefix}input_ids"), batch.get(f"{prefix}labels")
    is_trained = batch.get("completion_mask", None if labels is None else labels != -100)
    if token_ids is None or is_trained is None:
        raise CurriError(
            "A KL target needs input_ids with labels or a completion_mask in each batch, but the batches have "
            f"{', '.join(batch)}. Use the trainer's own data collator, or set a learning rate."
        )
    return token_ids, batch.get(f"{prefix}attention_mask", torch.ones_like(token_ids)).bool(), is_trained.bool()
