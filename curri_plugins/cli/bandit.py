"""`curri bandit`: runs the samplers' tabular theory, and plots their convergence."""

import argparse
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from curri_plugins.base import files
from curri_plugins.base.checks import Count, Several, Whole, check, check_choice
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.text import as_table
from curri_plugins.recipes.settings import given
from curri_plugins.theory import BOUNDS, MAX_ENTRIES, BanditRun, run_bandit

# The lowest value that the bandit plot shows. Anything smaller is rounding error.
_PLOT_FLOOR = 1e-17


def bandit_command(options: argparse.Namespace) -> tuple[Any, str]:
    rewards = _bandit_rewards(options)
    settings = given(options, "beta", "steps", "learning_rate", "noise", "seed")
    runs = {name.strip(): run_bandit(rewards, name.strip(), **settings) for name in options.samplers.split(",")}
    for name, run in runs.items():
        if not np.isfinite(run.max_delta).all():
            warn(
                f"{name} diverged. The default learning rate is safe only for rewards within a range of 1, so lower "
                "--learning_rate."
            )
    steps = sorted({*range(min(options.steps, 12)), options.steps - 1})
    rows = ([str(step + 1), *(f"{run.max_delta[step]:.3e}" for run in runs.values())] for step in steps)
    lines = ["max |delta| after each step", as_table([["step", *runs], *rows], "right")]
    if "output" in options or not options.json:
        path = Path(getattr(options, "output", "bandit.png"))
        within_theory = np.ptp(rewards, axis=-1).max() <= 1 and "learning_rate" not in options
        _plot_bandit(runs, path, within_theory, options.noise)
        lines.append(f"Wrote {path}")
    result = {name: [v if math.isfinite(v) else None for v in run.max_delta.tolist()] for name, run in runs.items()}
    return result, "\n".join(lines)


def _bandit_rewards(options: argparse.Namespace) -> Any:
    """Return the rewards, of shape (contexts, arms): parsed from `--rewards`, or else drawn at random."""
    if "rewards" not in options:
        contexts = getattr(options, "contexts", 1)
        arms = getattr(options, "arms", 20)
        check("contexts", contexts, Count)
        check("arms", arms, Several)
        check("seed", options.seed, Whole)
        check("contexts × arms", contexts * arms, Annotated[int, Field(le=MAX_ENTRIES)])
        return np.random.default_rng(options.seed).random((contexts, arms))
    if given(options, "arms", "contexts"):
        raise CurriError("--arms and --contexts are the size of a random bandit. With --rewards, leave them out.")
    try:
        return [[float(reward) for reward in context.split(",")] for context in options.rewards.split(";")]
    except ValueError:
        raise CurriError(f"--rewards must be numbers, as in 0,0.5,1, not {options.rewards!r}.") from None


def _plot_bandit(runs: dict[str, BanditRun], path: Path, with_bounds: bool, noise: float) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    check_choice("the ending of --output", path.suffix.lower(), (".png", ".svg", ".pdf"))
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, run in runs.items():
        steps = np.arange(1.0, len(run.max_delta) + 1)
        marker = "o" if len(steps) <= 30 else ""
        (line,) = left.semilogy(steps, run.max_delta.clip(_PLOT_FLOOR, 1e17), marker=marker, markersize=4, label=name)
        right.semilogy(steps, run.value_gap.clip(_PLOT_FLOOR, 1e17), marker=marker, markersize=4)
        if with_bounds and not noise and name in BOUNDS:
            left.semilogy(steps, BOUNDS[name](steps).clip(_PLOT_FLOOR), "--", color=line.get_color(), label="its bound")
    if with_bounds and 0 < noise < 1 / 576:
        left.axhline(14 * noise, linestyle="--", color="grey", label="14 s, the noise bound")
    for axes, label in ((left, "max |δ|"), (right, "value gap")):
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper", frameon=False)
    with files.replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=130)
