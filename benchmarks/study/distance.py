"""How far a model is from its start, by code that shares nothing with the package."""

import itertools
from statistics import fmean
from typing import Any

import torch

_PROMPTS = 64


@torch.no_grad()
def kl(model: Any, start: Any, tokenizer: Any, prompts: list[str], new_tokens: int) -> float:
    """In nats per token, along the model's own responses."""
    found, encoded = [], tokenizer(prompts[:_PROMPTS]).input_ids
    for _, same_length in itertools.groupby(sorted(encoded, key=len), len):
        given = torch.tensor([*same_length])
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": new_tokens}
        ids = model.generate(given, attention_mask=torch.ones_like(given), **options)
        ends = (ids[:, given.shape[1] :] == tokenizer.eos_token_id).long()
        logits = (each(ids[:, :-1], logits_to_keep=ends.shape[1]).logits.float() for each in (model, start))
        ours, theirs = (each.log_softmax(-1) for each in logits)
        found += (ours.exp() * (ours - theirs)).sum(-1)[ends.cumsum(1) == ends].tolist()
    return fmean(found)
