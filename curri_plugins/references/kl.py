"""The KL check of 2D-Curri-DPO (arXiv 2504.07856)."""

from collections.abc import Sequence

from curri_plugins.base.seeds import derive_seed
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models
from curri_plugins.models.generation.rows import Request, fit
from curri_plugins.references.drift import Completion, kl_to_reference

_PROMPTS_PER_CHUNK = 256


def estimate_kl(
    models: Models,
    prompts: Sequence[Sequence[int]],
    *,
    seed: int,
    max_new_tokens: int,
    per: str = "token",
    is_chat: bool = False,
) -> float:
    """KL(policy ‖ reference): exact over the vocabulary, at each position of one policy sample for each prompt.

    The log-ratio of the sampled tokens has the same mean with several times the noise; on the training pairs, which
    the policy did not write, it has the wrong sign. Every rank passes the same prompts and gets the same number.
    """
    requests = []
    for number, prompt in enumerate(prompts):
        kept, token_budget = fit(prompt, max_new_tokens, models.context_length)
        requests.append(Request(tuple(kept), derive_seed(seed, number), token_budget, is_chat=is_chat))

    def sample(share: Sequence[Request]) -> list[Completion]:
        return [Completion(each.request.prompt, each.token_ids) for each in models.engine.sample(share, Decoding())]

    with models.phase():
        completions = [each for _, chunk in models.in_chunks(sample, requests, _PROMPTS_PER_CHUNK) for each in chunk]
        per_token = kl_to_reference(models, completions)
    return float(per_token.sum(dtype=float)) / (len(per_token) if per == "token" else len(completions))
