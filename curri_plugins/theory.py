"""Tabular DPO, from "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605).

A bandit has A arms with rewards r, and the policy is softmax(θ), which starts at the reference. With
g(y, y′) = β · (the log-ratio of y − that of y′), DPO should bring δ = r(y) − r(y′) − g to 0. One exact step is

    θ(y) += η · β · Σ w(y, y′) · (σ(r(y) − r(y′)) − σ(g(y, y′))),  summed over y′,

and a sampler is fully described by its weights w. A contextual bandit has one such bandit for each context.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from curri_plugins.base.checks import Count, NotNegative, Positive, Whole, check_choice, checked
from curri_plugins.base.errors import CurriError

__all__ = ["BanditRun", "run_bandit"]

Array = NDArray[np.float64]

# Upper bound on the size of an array: both contexts × arms² and steps × contexts × arms.
MAX_ENTRIES = 10_000_000


# Each sampler's weights w, as a function of the reward gaps and the implicit reward gaps.
SAMPLERS: dict[str, Callable[[Array, Array], Array]] = {
    "unif": lambda rewards, implicit: mixed_weights(0 * rewards),
    "mix_r": lambda rewards, implicit: mixed_weights(rewards),
    "mix_p": lambda rewards, implicit: mixed_weights(implicit),
    "mix_p_star": lambda rewards, implicit: mixed_weights(implicit.clip(-1, 1)),
    # The paper's ablations: component ① alone, which both mixtures share, and each mixture's component ② alone.
    "uniform_part": lambda rewards, implicit: np.full_like(rewards, 2),
    "mix_r_guided": lambda rewards, implicit: 2 * np.cosh(rewards),
    "mix_p_guided": lambda rewards, implicit: 2 * np.cosh(implicit),
}

# Upper bounds on max |δ| after a number of exact steps, for rewards within a range of 1 (Theorems 1, 3 and 4).
BOUNDS: dict[str, Callable[[Array], Array]] = {
    "unif": lambda steps: 0.588**steps,
    "mix_r": lambda steps: 0.5 ** (2 ** steps.clip(max=64) - 1),
    "mix_p": lambda steps: 0.611 ** (2 ** steps.clip(max=64) - 1),
}


@dataclass(frozen=True)
class BanditRun:
    """The result of `run_bandit`. Each array has one entry for the state after each step.

    Args:
        max_delta: max |δ| over all pairs of arms and all contexts, with shape (steps,).
        value_gap: V* − V, where V = E[r] − β · KL(policy ‖ reference), averaged over the contexts. Its shape is
            (steps,).
        implicit_rewards: β · (θ − the reference's θ), with shape (steps, *rewards.shape).
    """

    max_delta: Array
    value_gap: Array
    implicit_rewards: Array


@checked
def run_bandit(
    rewards: ArrayLike,
    sampler: str = "mix_p",
    *,
    beta: Annotated[float, Field(ge=1e-9, le=1e9)] = 3.0,
    steps: Count = 10,
    learning_rate: Positive | None = None,
    noise: NotNegative = 0.0,
    reference: ArrayLike | None = None,
    seed: Whole = 0,
) -> BanditRun:
    """Run tabular DPO on a bandit.

    Args:
        rewards: The reward of each arm, with shape (arms,) or (contexts, arms).
        sampler: `"unif"`, `"mix_r"`, `"mix_p"` or `"mix_p_star"`, or one component alone: `"uniform_part"`,
            `"mix_r_guided"` or `"mix_p_guided"`.
        beta: DPO's β.
        steps: The number of gradient steps.
        learning_rate: The learning rate η. Defaults to 1 / (β² · arms), as in the theorems.
        noise: The noise level s. Each gradient entry gets normal noise with standard deviation β · arms · s.
        reference: The reference policy's logits, in the shape of `rewards`. By default the reference is uniform.
        seed: The random seed of the noise.

    Returns:
        The errors and the implicit rewards after each step. If the run diverges, they are infinite or NaN from that
            step on.

    Example:
        ```python
        run = run_bandit([0.0, 0.3, 1.0], sampler="mix_p", steps=5)
        print(run.max_delta)
        ```
    """
    check_choice("sampler", sampler, SAMPLERS)
    table = _as_table(rewards, "rewards")
    logits = np.zeros_like(table) if reference is None else _as_table(reference, "reference")
    if logits.shape != table.shape:
        raise CurriError(f"reference has the shape {logits.shape}, and must have that of the rewards, {table.shape}.")
    arms = table.shape[-1]
    if table.size * max(arms, steps) > MAX_ENTRIES:
        raise CurriError(f"contexts × arms × the larger of arms and steps must be at most {MAX_ENTRIES:,}.")
    rate = 1 / (beta**2 * arms) if learning_rate is None else learning_rate

    rng = np.random.default_rng(seed)
    reward_gaps = _gaps(table)
    implicit = np.zeros((steps + 1, *table.shape))
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps):
            gaps = _gaps(implicit[step])
            errors = (np.tanh(reward_gaps / 2) - np.tanh(gaps / 2)) / 2  # σ(a) − σ(b)
            ascent = beta * (SAMPLERS[sampler](reward_gaps, gaps) * errors).sum(-1)
            ascent += beta * arms * noise * rng.standard_normal(table.shape)
            implicit[step + 1] = implicit[step] + beta * rate * ascent
        implicit = implicit[1:]
        # V* − V = β · KL(policy ‖ optimal policy)
        policy = _log_softmax(logits + implicit / beta)
        optimal = _log_softmax(logits + table / beta)
        value_gap = beta * (np.exp(policy) * (policy - optimal)).sum(-1).clip(min=0)
        max_delta = np.ptp(table - implicit, axis=-1)
    return BanditRun(max_delta.reshape(steps, -1).max(1), value_gap.reshape(steps, -1).mean(1), implicit)


def mixed_weights(gaps: Array) -> Array:
    """Return 2 + e^z + e^−z for each gap z. This equals 1 / σ′(z), so it cancels the slope of the loss at z."""
    return 2 + 2 * np.cosh(gaps)


def _as_table(values: ArrayLike, name: str) -> Array:
    try:
        table = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        table = np.zeros(0)
    if table.ndim not in (1, 2) or table.shape[-1] < 2 or not table.size or not np.isfinite(table).all():
        raise CurriError(f"{name} must be two or more finite numbers, or rows of equally many, not {values!r:.80}.")
    return table


def _gaps(values: Array) -> Array:
    """Return the difference between every two arms, with shape (..., arms, arms)."""
    return values[..., :, None] - values[..., None, :]


def _log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
