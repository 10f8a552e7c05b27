"""Turns on the DPOP penalty in offline DPO, if the chosen responses are already likely under the initial model.

DPO only widens the gap between two responses. If the rejected one is already the less likely, lowering it frees
little probability, and the updates tend to make the chosen one less likely too. A KL target goes far enough for the
model to get worse. The penalty, from *Smaug* (arXiv 2402.13228), keeps each best response at least as likely as it is
under the reference. On other data it only slows learning, so it is not always on.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.intervals import wilson_interval
from curri_plugins.base.seeds import stream
from curri_plugins.models.generation.draw import fit_to_context
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.generation.models import Models
from curri_plugins.references.drift import Completion
from curri_plugins.sampling.groups import SIDES
from curri_plugins.training.component import Component, RunContext
from curri_plugins.training.features.probe import Probe

# The chosen responses count as likely if the model prefers them to the rejected ones in this share of the pairs.
# With the graded or human labels of our study, the share is 0.5 to 0.7.
_MIN_PREFERRED_SHARE = 0.75
# They also do if the model would sample them with this mean probability, which happens only with short answers.
_MIN_PROBABILITY = 0.1
# Both are estimated on at most this many pairs.
_PAIRS_SEEN = 128


class DPOPPenalty(Component):
    """Decides before the first step whether the loss gets the penalty. A resumed run keeps that decision."""

    name = "dpop"
    is_on = False

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        if not _is_allowed(run):
            raise CurriError(
                "The checkpoint was trained with the DPOP penalty, which these settings turn off. Resume with "
                "AutoCallback and the same loss settings, or load the checkpoint as the model of a new run."
            )

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return _is_allowed(run) or bool(run.stored.get(cls.name))

    def restore(self, state: bool, folder: Path) -> None:
        self.is_on = state

    def start(self) -> None:
        run = self.run
        # A script that has its own learning rate was tuned with TRL's loss, and keeps it.
        if run.config.target_kl and not run.resumed_from:
            models = run.get(Probe).policy
            totals = _total_log_probs(models, self._draw_pairs(models))
            self.is_on = are_chosen_likely(totals[::2], totals[1::2])
        if self.is_on:
            ranks.notify(
                "The chosen responses are already likely under the initial model. On such data, DPO can make them less "
                "likely, so the loss has a penalty (DPOP) that prevents this."
            )
            run.cleanup.enter_context(run.adapter.dpop_penalty())
            run.log.add_settings(dpop=True)

    def state_dict(self) -> bool:
        return self.is_on

    def _draw_pairs(self, models: Models) -> list[Completion]:
        """Return the better and the worse response of some rows, in turn. Tied pairs are skipped."""
        data = self.run.data
        indices = stream(self.run.args.seed, "dpop").permutation(len(data.rows))[:_PAIRS_SEEN].tolist()
        limit = models.length_limit(data.max_length)
        label_column = self.run.config.soft_labels and self.run.config.soft_labels.column
        completions: list[Completion] = []
        for row, scores in zip(data.rows.with_format(None).select(indices), data.pair_scores(indices), strict=True):
            label = float(row[label_column]) if label_column else 1.0
            responses = [row[f"{side}_ids"] for side in (SIDES if label > 0.5 else reversed(SIDES))]
            prompt = row["prompt_ids"] or data.chat_tokenizer.encode("")
            prompt, room = fit_to_context(prompt, max(map(len, responses)), limit)
            chosen, rejected = (ids[:room] for ids in responses)
            is_tied = label == 0.5 if label_column else len(set(scores)) == 1
            if chosen != rejected and not is_tied:
                completions += Completion(prompt, chosen), Completion(prompt, rejected)
        return completions


def are_chosen_likely(chosen: Sequence[float], rejected: Sequence[float]) -> bool:
    """Return whether the chosen responses count as likely, given a model's log-probabilities of some pairs."""
    if not chosen:
        return False
    if fmean(map(math.exp, chosen)) >= _MIN_PROBABILITY:
        return True
    share = fmean(first > second for first, second in zip(chosen, rejected, strict=True))
    could_be_chance = wilson_interval(share, len(chosen))[0] <= 0.5
    return share >= _MIN_PREFERRED_SHARE and not could_be_chance


def _is_allowed(run: RunContext) -> bool:
    is_offline_dpo = run.data.is_dpo and not run.config.samples
    return run.config.allows_dpop and is_offline_dpo and run.adapter.has_plain_dpo_loss


def _total_log_probs(models: Models, completions: Sequence[Completion]) -> list[float]:
    """Return the policy's log-probability of each completion. The processes share the work, and all get the result."""

    def score(share: Sequence[Completion]) -> list[float]:
        prompts, responses = zip(*share, strict=True)
        return [sum(values) for values in log_probs(models.policy, prompts, responses)]

    with models.phase():
        return [total for _, chunk in models.in_chunks(score, completions, 2 * _PAIRS_SEEN) for total in chunk]
