"""The health checks, and the sample statistics that they use. Each check returns a warning message, or None."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from curri_plugins.base.errors import MODEL_UNCHANGED

# The increase in `repetition` over the baseline above which responses count as collapsed.
_MORE_REPETITION = 0.25
# Responses also count as collapsed if they keep less than this fraction of the baseline's diversity or unrepeated text.
_MIN_SHARE_KEPT = 0.5
# The mean length, in tokens, below which responses may be alike simply because they are correct.
_SHORT_ANSWER = 8


@dataclass(frozen=True)
class SampleStatistics:
    """Statistics of a set of tokenized responses.

    Attributes:
        repetition: The fraction of a response's bigrams that repeat an earlier one in it, averaged over responses.
        diversity: The fraction of distinct bigrams over all responses. A response's first token counts as a bigram.
        length: The mean number of tokens in a response.
        ended_share: The fraction of the responses that ended instead of being truncated.
    """

    repetition: float
    diversity: float
    length: float
    ended_share: float

    @classmethod
    def of(cls, responses: Sequence[Sequence[int]], ended: Sequence[bool]) -> Self:
        bigrams = [list(itertools.pairwise([None, *ids])) or [(None, None)] for ids in responses]
        return cls(
            repetition=fmean(1 - len(set(own)) / len(own) for own in bigrams),
            diversity=len(set(itertools.chain(*bigrams))) / sum(map(len, bigrams)),
            length=fmean(map(len, responses)),
            ended_share=fmean(ended),
        )


def has_collapsed(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> bool:
    """Return whether the responses are far more repetitive, or far less diverse, than both baselines.

    Correct answers of a few tokens may all be alike, so without `data` their low diversity does not count.

    Args:
        found: The statistics of the policy's responses.
        start: The statistics of the initial model's responses, which are the first baseline.
        data: The statistics of the dataset's chosen responses, if there are any, which are the second baseline.
    """
    sound = start, data or start
    repetition = max(each.repetition for each in sound)
    diversity = min(each.diversity for each in sound)
    most_repetition = min(repetition + _MORE_REPETITION, 1 - _MIN_SHARE_KEPT * (1 - repetition))
    may_be_alike = data is None and found.length < _SHORT_ANSWER
    return found.repetition > most_repetition or (found.diversity < _MIN_SHARE_KEPT * diversity and not may_be_alike)


# The checks that detect degenerate samples. The other checks detect problems with the progress of training.
DEGENERATE = ("repetition", "length_drift")
# The KL to the initial model, in nats per token, below which the policy generates practically the same text.
UNCHANGED_KL = 1e-4

# The largest acceptable drop in the chosen responses' log-probability, in nats per token.
_MAX_CHOSEN_FALL = 1.5
# The mean absolute reward margin divided by beta, in nats, below which the model is not learning.
_MIN_LOG_RATIO_MARGIN = 0.1
# The reward accuracy below which the model counts as no better than chance.
_MIN_ACCURACY = 0.55
# The largest acceptable factor by which the mean response length may grow or shrink.
_LENGTH_FACTOR = 2.5
# The largest acceptable drop in `ended_share`.
_ENDED_SHARE_LOST = 0.5
_GO_BACK = "Go back to an earlier checkpoint, and lower the learning rate; or raise beta, if the trainer has one."


def repetition(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> str | None:
    """Return a warning if the responses have collapsed. The arguments are as in `has_collapsed`."""
    if not has_collapsed(found, start, data):
        return None
    return (
        f"The model's responses have collapsed. {found.repetition:.0%} of a response repeats itself "
        f"({start.repetition:.0%} at the start), and {found.diversity:.0%} of all the text is distinct "
        f"({start.diversity:.0%} at the start). A win rate or an accuracy does not show this. {_GO_BACK}"
    )


def is_degenerate(check: Mapping[str, Any]) -> bool:
    """Return whether the record of a health check shows a degenerate model.

    A record with warnings but no `kl` has no samples, because the model produced NaN. That counts as degenerate too.
    """
    troubles = check.get("troubles", ())
    return any(name in DEGENERATE for name in troubles) or bool(troubles and "kl" not in check)


def runaway_kl(kl: float | None, max_kl: float) -> str | None:
    """Return a warning if the KL to the initial model exceeds `max_kl`. Both are in nats per token."""
    if kl is None or kl <= max_kl:
        return None
    return (
        f"KL to the initial model is {kl:.3g} nats per token, past max_kl={max_kl:g}. Read the model's samples, since "
        f"it may have lost abilities that the data does not cover. {_GO_BACK}"
    )


def unchanged(kl: str, learning_rate: float | None, steps: int) -> str:
    """Return the warning for a run whose final KL to the initial model is below `UNCHANGED_KL`.

    Args:
        kl: The final KL, formatted as text.
        learning_rate: The run's learning rate, or None if a KL target set it.
        steps: The number of steps in the run.
    """
    found = f"{MODEL_UNCHANGED}. Its KL to the initial model is {kl}."
    if learning_rate is None:
        return f"{found} Train for more than {steps:,} steps, since the first few only find the learning rate."
    return (
        f"{found} {steps:,} steps at learning_rate={learning_rate:g} are too little. Raise the learning rate, by 10 to "
        "100 times; LoRA needs about 1e-4. A KL target finds the rate for you: --target_kl, or TargetKLCallback."
    )


def for_a_target(message: str) -> str:
    """Adapt a warning to a run with a KL target, in which the user changes `target_kl` instead of the learning rate."""
    return message.replace("the learning rate", "target_kl")


def length_drift(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> str | None:
    """Return a warning if the responses have become much shorter or longer, or far more of them are truncated.

    The arguments are as in `has_collapsed`. Moving towards the length of the chosen responses is not drift. One token
    is added to each length, so that a change such as from 2 to 6 tokens is not drift either.
    """
    sound = start, data or start
    shortest, longest = (1 + pick(each.length for each in sound) for pick in (min, max))
    is_short = 1 + found.length < shortest / _LENGTH_FACTOR
    is_long = 1 + found.length > longest * _LENGTH_FACTOR
    if not (is_short or is_long or found.ended_share < min(each.ended_share for each in sound) - _ENDED_SHARE_LOST):
        return None
    return (
        f"The model's responses have become far too {'short' if is_short else 'long'}: {found.length:.0f} tokens "
        f"({start.length:.0f} at the start), and {found.ended_share:.0%} of them end ({start.ended_share:.0%} at the "
        "start). curri audit shows whether the data favours a length, and the filter length_gap removes that. "
        "Otherwise raise beta."
    )


@dataclass
class Progress:
    """A running summary of the trainer's logged rewards, as log-ratios log(policy / reference) of whole responses.

    Attributes:
        chosen: The moving average of the chosen responses' log-ratio, against the current reference model.
        chosen_before: The part of that log-ratio that earlier updates of the reference model have absorbed.
        steps: The number of steps that `margin` and `accuracy` are summed over.
        margin: The sum of the absolute log-ratio margins.
        accuracy: The sum of the reward accuracies.
        logged_step: The step of the latest log entry.
        has_moved_reference: Whether the reference model has been updated.
    """

    chosen: float = 0.0
    chosen_before: float = 0.0
    steps: int = 0
    margin: float = 0.0
    accuracy: float = 0.0
    logged_step: int = 0
    has_moved_reference: bool = False

    def add(self, log: Mapping[str, Any], step: int, max_steps: int, beta: float) -> None:
        """Record a log entry of the trainer, which covers the steps since the previous entry."""
        steps = step - self.logged_step
        self.logged_step = step
        self.chosen += (1 - 0.75**steps) * (log["rewards/chosen"] / beta - self.chosen)
        if 5 * step > max_steps:  # Skip the first fifth of the run, when the model has learnt little.
            self.steps += steps
            self.margin += steps * abs(log["rewards/margins"]) / beta
            self.accuracy += steps * log["rewards/accuracies"]

    def move_reference(self, alpha: float) -> None:
        """Account for an update of the reference model with the weight `alpha`."""
        self.chosen_before += alpha * self.chosen
        self.chosen *= 1 - alpha
        self.has_moved_reference = True


def chosen_falling(progress: Progress, tokens: float) -> str | None:
    """Return a warning if the chosen responses' log-probability has dropped by more than is usual in DPO.

    `tokens` is the mean length of a chosen response.
    """
    fall = -(progress.chosen_before + progress.chosen) / tokens
    if not fall > _MAX_CHOSEN_FALL:
        return None
    return (
        f"The chosen responses have become far less likely, by {fall:.1f} nats per token: the model wins its margin "
        "by moving away from both responses. Lower the learning rate, raise beta, or add an SFT term with "
        "loss_type=['sigmoid', 'sft']."
    )


def not_learning(progress: Progress, max_steps: int, step_rows: int) -> str | None:
    """Return a warning if the reward margin stays near 0, or the reward accuracy stays near chance.

    A long run is checked from its midpoint on, and a short run near its end. The check is skipped once the reference
    model has been updated, because an update resets the implicit rewards.
    """
    is_due = progress.logged_step >= min(max(max_steps // 2, 100), 0.9 * max_steps)
    if not is_due or progress.steps < 8 or progress.has_moved_reference:
        return None
    margin = progress.margin / progress.steps
    accuracy = progress.accuracy / progress.steps
    if margin < _MIN_LOG_RATIO_MARGIN:
        return (
            f"The model is not learning: it has moved the two responses of a pair apart by only {margin:.1g} nats. "
            "Raise the learning rate, by 10 times to begin with."
        )
    if accuracy + 1 / math.sqrt(progress.steps * step_rows) < _MIN_ACCURACY:  # Two standard errors.
        return (
            f"The model is not learning: it ranks {accuracy:.0%} of the training pairs correctly, which is about "
            "chance. Run curri audit to look for wrong labels."
        )
    return None
