"""The samplers of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605)."""

import math
from dataclasses import dataclass

from curri_plugins.errors import CurriError, check_choice, check_number
from curri_plugins.plugins.protocols import POLICY, REFERENCE, PairSampler, SamplingContext, Source

BEYOND_POLICY = Source(1.5, -0.5)
HALFWAY = Source(0.5, 0.5)


@dataclass(frozen=True)
class _Always:
    first: Source
    second: Source

    @property
    def needs_reference(self) -> bool:
        return bool(self.first.reference or self.second.reference)

    def __call__(self, context: SamplingContext) -> tuple[Source, Source]:
        return self.first, self.second


def on_policy() -> PairSampler:
    """Both responses from the policy."""
    return _Always(POLICY, POLICY)


def reference() -> PairSampler:
    """Both responses from the reference: the paper's vanilla DPO."""
    return _Always(REFERENCE, REFERENCE)


def hybrid() -> PairSampler:
    """One response from each: hybrid GSHF."""
    return _Always(POLICY, REFERENCE)


class MixP:
    """With probability `mix_ratio`, one response from beyond the policy and one from halfway to the reference.

    Otherwise both come from the policy. A `reward_margin` r sets the ratio to the theory's cosh r / (cosh r + 1).
    """

    def __init__(
        self, mix_ratio: float | None = None, reward_margin: float | None = None, anchor: str = "current"
    ) -> None:
        check_choice("anchor", anchor, ("current", "initial"))
        if reward_margin is not None:
            if mix_ratio is not None:
                raise CurriError(
                    "reward_margin sets mix_ratio, so give only one. To scale the labels too, pass reward_scale."
                )
            check_number("reward_margin", reward_margin, 0, 700, above=True)  # cosh overflows just past 700.
            mix_ratio = math.cosh(reward_margin) / (math.cosh(reward_margin) + 1)
        self.mix_ratio = 0.7 if mix_ratio is None else mix_ratio
        check_number("mix_ratio", self.mix_ratio, 0, 1)
        self.reward_margin = reward_margin
        self.anchor = anchor

    def __call__(self, context: SamplingContext) -> tuple[Source, Source]:
        return (BEYOND_POLICY, HALFWAY) if context.rng.random() < self.mix_ratio else (POLICY, POLICY)
