"""The KL check for rows with images, for which our engine cannot sample."""

from contextlib import ExitStack

from accelerate.utils import send_to_device

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.models.generation.draw import exact_kl
from curri_plugins.models.weights import sharding
from curri_plugins.training import compat
from curri_plugins.training.setup import Setup


def kl_along_chosen(setup: Setup, rows: Rows, max_new_tokens: int, per: str) -> float:
    """KL(policy ‖ reference): exact over the vocabulary, at each of the first positions of the rows' chosen responses.

    The rows divide evenly among the ranks, so all make equally many passes, as sharded weights need.
    """
    networks, sums = setup.models.engine.networks, []
    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(network.evaluating())
        stack.callback(sharding.forget_passes, setup.optimizer)
        for row in rows[ranks.index() :: ranks.count()].tolist():
            batch = send_to_device(dict(setup.collate([setup.given_dataset[row]])), setup.args.device)
            # Of the chosen sequence, which comes first. The images cannot be told apart by side.
            answered = batch["completion_mask"][0, 1:].nonzero()[:max_new_tokens, 0]
            inputs = compat.model_arguments(batch, fused=False)
            logits = [network(**inputs).logits[0, answered].float() for network in networks]
            sums.append((exact_kl(*logits).sum().item(), len(answered)))
    totals, lengths = zip(*(each for some in ranks.gather(sums) for each in some), strict=True)
    return sum(totals) / max(sum(lengths) if per == "token" else len(lengths), 1)
