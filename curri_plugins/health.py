"""The health checks, and the statistics of samples that they read. Each check returns a warning, or None."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from curri_plugins.base.errors import MODEL_UNCHANGED

_MORE_REPETITION = 0.25
_MIN_SHARE_KEPT = 0.5
_SHORT_ANSWER = 8  # Tokens.


@dataclass(frozen=True)
class SampleStatistics:
    repetition: float
    """The share of a response's bigrams that it has had before, as a mean over responses."""
    diversity: float
    """The share of all the responses' bigrams that are distinct. A first token counts as one."""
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
    """Whether the responses loop, or are all alike, far beyond both the starting model's and the chosen ones.

    Right answers of a few tokens may well be alike, and without `data` nothing says that they should not be.
    """
    sound = start, data or start
    repetition, diversity = max(each.repetition for each in sound), min(each.diversity for each in sound)
    most_repetition = min(repetition + _MORE_REPETITION, 1 - _MIN_SHARE_KEPT * (1 - repetition))
    may_be_alike = data is None and found.length < _SHORT_ANSWER
    return found.repetition > most_repetition or (found.diversity < _MIN_SHARE_KEPT * diversity and not may_be_alike)


DEGENERATE = ("repetition", "length_drift")
"""The checks that say that the samples are damaged. The others say that training is not going as it should."""
UNCHANGED_KL = 1e-4
"""In nats per token. A model that is nearer its start than this writes what that does."""

_MAX_CHOSEN_FALL = 1.5  # Nats per token.
_MIN_LOG_RATIO_MARGIN = 0.1  # Nats.
_MIN_ACCURACY = 0.55
_LENGTH_FACTOR = 2.5
_ENDED_SHARE_LOST = 0.5
_GO_BACK = "Go back to an earlier checkpoint, and lower the learning rate; or raise beta, if the trainer has one."


def repetition(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> str | None:
    if not has_collapsed(found, start, data):
        return None
    return (
        f"The model's responses have collapsed. {found.repetition:.0%} of a response repeats itself "
        f"({start.repetition:.0%} at the start), and {found.diversity:.0%} of all the text is distinct "
        f"({start.diversity:.0%} at the start). A win rate or an accuracy does not show this. {_GO_BACK}"
    )


def is_degenerate(check: Mapping[str, Any]) -> bool:
    """Of a check's record. One with no samples is of a model that gave NaN."""
    troubles = check.get("troubles", ())
    return any(name in DEGENERATE for name in troubles) or bool(troubles and "kl" not in check)


def runaway_kl(kl: float | None, max_kl: float) -> str | None:
    if kl is None or kl <= max_kl:
        return None
    return (
        f"The model is {kl:.3g} nats per token from the one that it started as, past max_kl={max_kl:g}. Read its "
        f"samples: it may have lost what the data does not cover. To stay nearer: {_GO_BACK}"
    )


def unchanged(kl: str, learning_rate: float | None, steps: int) -> str:
    """For a run that ends below `UNCHANGED_KL`. `kl` is in words, and a run with a KL target has no `learning_rate`."""
    found = f"{MODEL_UNCHANGED}. Its KL to the initial model is {kl}."
    if learning_rate is None:
        return f"{found} Train for more than {steps:,} steps, or raise target_kl."
    return (
        f"{found} {steps:,} steps at learning_rate={learning_rate:g} are too little. Raise the learning rate, by 10 to "
        "100 times; LoRA needs about 1e-4. A KL target finds the rate for you: --target_kl, or TargetKLCallback."
    )


def for_a_target(message: str) -> str:
    """The same advice, where a KL target sets the learning rate."""
    return message.replace("the learning rate", "target_kl")


def length_drift(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> str | None:
    """Moving towards the chosen responses is no drift. A token is added to each length, so that 2 to 6 is none."""
    sound = start, data or start
    shortest, longest = (1 + pick(each.length for each in sound) for pick in (min, max))
    is_short, is_long = 1 + found.length < shortest / _LENGTH_FACTOR, 1 + found.length > longest * _LENGTH_FACTOR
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
    """What the trainer's logs have shown so far, as log(policy / reference) of whole responses."""

    chosen: float = 0.0
    """Against the current reference, smoothed over steps."""
    chosen_before: float = 0.0
    """What it had reached against the earlier references."""
    steps: int = 0
    """Those that `margin` and `accuracy` are summed over."""
    margin: float = 0.0
    """Without its sign."""
    accuracy: float = 0.0
    logged_step: int = 0
    has_moved_reference: bool = False

    def add(self, log: Mapping[str, Any], step: int, max_steps: int, beta: float) -> None:
        steps, self.logged_step = step - self.logged_step, step
        self.chosen += (1 - 0.75**steps) * (log["rewards/chosen"] / beta - self.chosen)
        if 5 * step > max_steps:  # No run has learnt much in its first fifth.
            self.steps += steps
            self.margin += steps * abs(log["rewards/margins"]) / beta
            self.accuracy += steps * log["rewards/accuracies"]

    def move_reference(self, alpha: float) -> None:
        self.chosen_before += alpha * self.chosen
        self.chosen *= 1 - alpha
        self.has_moved_reference = True


def chosen_falling(progress: Progress, tokens: float) -> str | None:
    """Some fall is usual in DPO. `tokens` is the mean length of a chosen response."""
    if not (fall := -(progress.chosen_before + progress.chosen) / tokens) > _MAX_CHOSEN_FALL:
        return None
    return (
        f"The chosen responses have become far less likely, by {fall:.1f} nats per token: the model wins its margin "
        "by moving away from both responses. Lower the learning rate, raise beta, or add an SFT term with "
        "loss_type=['sigmoid', 'sft']."
    )


def not_learning(progress: Progress, max_steps: int, step_rows: int) -> str | None:
    """A long run is judged from its middle on, a short one at its end. Rewards start afresh with each reference."""
    is_due = progress.logged_step >= min(max(max_steps // 2, 100), 0.9 * max_steps)
    if not is_due or progress.steps < 8 or progress.has_moved_reference:
        return None
    margin, accuracy = progress.margin / progress.steps, progress.accuracy / progress.steps
    if margin < _MIN_LOG_RATIO_MARGIN:
        return (
            f"The model is not learning: it has moved the two responses of a pair apart by only {margin:.1g} nats. "
            "Raise the learning rate, by 10 times to begin with."
        )
    if accuracy + 1 / math.sqrt(progress.steps * step_rows) < _MIN_ACCURACY:  # Two standard errors.
        return (
            f"The model is not learning: it ranks {accuracy:.0%} of the training pairs right, which is about chance. "
            "curri audit looks for wrong labels."
        )
    return None
