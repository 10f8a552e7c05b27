"""Draws the charts of a report.

Each public function draws on the axes that it is given. It returns False if the run has too little data for that chart,
which usually means fewer than two points.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from curri_plugins.base.rendering import BLUE, GREY, ORANGE
from curri_plugins.evaluation.report.runs import RunFiles

# A series with at least this many points is drawn as a moving average.
_SMOOTHED_FROM = 30

# The largest numbers of bins, grid cells and stages that get a label each.
_MAX_BIN_LABELS = 12
_MAX_CELL_LABELS = 36
_MAX_STAGE_LABELS = 27


def grid(axes: Axes, run: RunFiles) -> bool:
    """Draw the number of rows in each cell of the latest grid, and the curriculum's path through the cells."""
    if not run.traversals:
        return False
    plan = run.traversals[-1]
    # A selector that plans no passes has no path to draw.
    if len(plan["cells"]) < 2 or plan["cells"][0]["passes"] is None:
        return False
    cells = {tuple(cell["cell"]): (cell["rows"], f"{cell['rows']:,} rows") for cell in plan["cells"]}
    _grid_heat_map(axes, plan["grid"], cells, "Blues", 0, 1.7 * max(rows for rows, _ in cells.values()), offset=0.33)
    for start, end in itertools.pairwise(cells):
        arrow = {"arrowstyle": "-|>", "color": ORANGE, "shrinkA": 9, "shrinkB": 9, "lw": 1.4}
        axes.annotate("", end, start, arrowprops=arrow | {"connectionstyle": "arc3,rad=0.12"})
    if len(cells) <= _MAX_CELL_LABELS:
        for cell in plan["cells"]:
            circle = {"boxstyle": "circle", "fc": ORANGE, "ec": "none"}
            k, m = cell["cell"]
            axes.text(k, m, str(cell["stage"]), ha="center", va="center", color="white", bbox=circle)
    if plan["round"]:
        axes.set_title(f"round {plan['round']}", fontsize="medium")
    return True


def samples_by_bin(axes: Axes, run: RunFiles) -> bool:
    if not (windows := _windows(run)):
        return False
    responses = np.array([window["responses"] for window in windows])
    _bin_heat_map(axes, run, responses / responses.sum(1, keepdims=True), "share of the sampled responses", "Blues")
    return True


def reward_by_bin(axes: Axes, run: RunFiles) -> bool:
    if not (windows := _windows(run)):
        return False
    _bin_heat_map(axes, run, np.array([window["rewards"] for window in windows], float), "mean reward", "viridis")
    return True


def loss(axes: Axes, run: RunFiles) -> bool:
    validation = sorted(
        {name for log in run.logs for name in log if name.startswith("eval_") and name.endswith("loss")}
    )
    if all(len(run.series(name)[0]) < 2 for name in ("loss", *validation)):
        return False
    _stage_bands(axes, run)
    _curve(axes, *run.series("loss"), color=BLUE, label="training")
    for name in validation:
        label = " ".join(["validation", *name.split("_")[1:-1]])
        axes.plot(*run.series(name), marker="o", label=label, color=ORANGE if name == "eval_loss" else None)
    _label_axes(axes, "step", "loss")
    return True


def logged(axes: Axes, run: RunFiles, metrics: Mapping[str, str], label: str) -> bool:
    """Draw the training and validation values of `metrics`, which maps each metric to its label in the legend."""
    for (metric, legend), colour in zip(metrics.items(), (BLUE, ORANGE), strict=False):
        _curve(axes, *run.series(metric), color=colour, label=legend)
        validation = run.series(f"eval_{metric}")
        if validation[0]:
            title = "validation" if len(metrics) == 1 else f"{legend}, validation"
            axes.plot(*validation, "D--", color=colour if len(metrics) > 1 else ORANGE, mec="white", label=title)
    if not _has_curve(axes):
        return False
    if updates := [event["step"] for event in run.of_kind("reference_update")]:
        transform = axes.get_xaxis_transform()
        axes.vlines(updates, 0, 0.05, transform=transform, color=GREY, linewidth=1.5, label="reference update")
    _label_axes(axes, "step", label)
    return True


def kl_to_start(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    for run in runs:
        steps, kls = run.kl_to_start()
        if steps:
            axes.plot(steps, kls, marker="o", color=_colour(run, runs), label=_legend(run, runs))
    is_drawn = _has_curve(axes, beyond_start=len(runs) == 1 and bool(runs[0].health))
    if len(runs) == 1 and (budget := (runs[0].settings.get("health") or {}).get("max_kl")):
        axes.axhline(budget, color=GREY, linestyle="--", label="max_kl")
    _label_axes(axes, "step", "nats per token")
    return is_drawn


def repetition_and_diversity(axes: Axes, run: RunFiles) -> bool:
    axes.plot(*run.checked("repetition"), marker="o", color=ORANGE, label="repeated within a sample")
    axes.plot(*run.checked("diversity"), marker="o", color=BLUE, label="distinct over all")
    _label_axes(axes, "step", "share of bigrams")
    axes.set_ylim(-0.03, 1.03)
    return _has_curve(axes, beyond_start=True)


def kl_to_reference(axes: Axes, run: RunFiles) -> bool:
    """Draw the KL to the reference model, its threshold and the reference updates."""
    checks = run.of_kind("kl")
    updates = [event["step"] for event in run.of_kind("reference_update")]
    if len(checks) < 2 and len(updates) < 2:
        return False
    _stage_bands(axes, run)
    if checks:
        axes.plot(
            [check["step"] for check in checks], [check["kl"] for check in checks], color=BLUE, marker="o", label="KL"
        )
    if checks and checks[0]["threshold"] is not None:
        axes.axhline(checks[0]["threshold"], color=GREY, linestyle="--", label="threshold")
    if updates:
        axes.vlines(updates, 0, 1, transform=axes.get_xaxis_transform(), color=ORANGE, label="reference update")
    _label_axes(axes, "step", "KL to the reference (nats)")
    axes.set_ylim(bottom=0)
    return True


def reward_by_round(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    for run in runs:
        if rounds := run.of_kind("round"):
            points = [event["round"] for event in rounds], [event["reward"] for event in rounds]
            _curve(axes, *points, color=_colour(run, runs), label=_legend(run, runs))
    _label_axes(axes, "round", "mean reward of the responses")
    return _has_curve(axes)


def tied_share(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    for run in runs:
        steps, shares = run.tied_share()
        if steps:
            _curve(axes, steps, shares, shows_raw=len(runs) == 1, color=_colour(run, runs), label=_legend(run, runs))
    _label_axes(axes, "step", "share of prompts whose rewards all tied")
    axes.set_ylim(-0.03, 1.03)
    return _has_curve(axes)


def held_out_reward(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    """Draw the reward of the trainer's evaluations as a line, and that before and after training as two diamonds."""
    for run in runs:
        colour = _colour(run, runs)
        steps, rewards = run.evaluation_rewards()
        if steps:
            axes.plot(steps, rewards, marker=".", color=colour, label=_legend(run, runs))
        if change := run.reward_change:
            points = [0, run.kept_step], [change["before"], change["after"]]
            label = None if steps else _legend(run, runs)
            axes.plot(*points, "D" if len(steps) > 1 else "D:", color=colour, mec="white", label=label)
    if any(run.reward_change for run in runs):
        axes.plot([], [], "D", color=GREY, mec="white", label="before and after")
    _label_axes(axes, "step", "mean reward on the evaluation prompts")
    return _has_curve(axes)


def reward_against_kl(axes: Axes, run: RunFiles) -> bool:
    """Draw the judge's reward in each round, or else the margin, against the KL to the initial model.

    The KL is interpolated between the health checks.
    """
    steps, kls = run.kl_to_start()
    label = "mean reward of the round"
    points = [(event["step"], event["reward"]) for event in run.of_kind("round")]
    if not points:  # If the reference model moves, only the validation margin is relative to the initial model.
        metric = "eval_rewards/margins" if run.of_kind("reference_update") else "rewards/margins"
        points = list(zip(*run.series(metric), strict=True))
        label = "margin in implicit reward"
    points = [(step, value) for step, value in points if steps and step <= steps[-1]]
    if len(steps) < 3 or len(points) < 2:
        return False
    point_steps, values = zip(*points, strict=True)
    _curve(axes, np.interp(point_steps, steps, kls).tolist(), list(values), color=BLUE)
    axes.set(xlabel="KL to the initial model (nats per token)", ylabel=label)
    return True


def held_out_reward_against_kl(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    """Draw one line for each set of a run's evaluations that have the same data, judge and baseline."""
    for run in runs:
        lines: dict[str, list[tuple[float, float]]] = {}
        for evaluation in run.evaluations.values():
            if evaluation.get("kl") and "reward" in evaluation:
                setup = str([evaluation.get(name) for name in ("data", "judge", "baseline")])
                points = lines.setdefault(setup, [])
                if not points:
                    points.append((0.0, evaluation["reward"]["baseline"]))
                points.append((evaluation["kl"]["per_token"], evaluation["reward"]["model"]))
        for points in lines.values():
            axes.plot(*zip(*points, strict=True), marker="o", color=_colour(run, runs), label=_legend(run, runs))
    axes.set(xlabel="KL to the baseline (nats per token)", ylabel="mean held-out reward")
    return len(axes.lines) > 1 or _has_curve(axes, beyond_start=True)


def by_strength(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    """Draw each run's latest evaluation that has strengths: its reward if all share a judge, or else its accuracy."""
    measured = [(run, evaluation) for run in runs for evaluation in run.evaluations_with_strengths[-1:]]
    judges = [evaluation.get("judge") for _, evaluation in measured]
    has_rewards = all(judge and judge == judges[0] for judge in judges)
    key, part = ("reward", "model") if has_rewards else ("preference_accuracy", "rate")
    for run, evaluation in measured:
        shown = {each["strength"]: each for each in ({"strength": 1, **evaluation}, *evaluation["strengths"])}
        points = {
            strength: (each["kl"]["per_token"], each[key][part])
            for strength, each in sorted(shown.items())
            if each["kl"] and key in each
        }
        if points:
            line = [(0.0, evaluation["reward"]["baseline"] if has_rewards else 0.5), *points.values()]
            axes.plot(*zip(*line, strict=True), marker="o", color=_colour(run, runs), label=_legend(run, runs))
        for strength, point in points.items():
            axes.annotate(f"{strength:g}", point, (4, 4), textcoords="offset points", color=GREY, size="small")
    label = "mean held-out reward" if has_rewards else "held-out preference accuracy"
    axes.set(xlabel="KL to the initial model (nats per token)", ylabel=label)
    return bool(axes.lines)


def rates_by_cell(axes: Axes, rates: Mapping[str, Mapping[str, Any]]) -> bool:
    cells = {
        tuple(map(int, name.split(","))): (cell_rate["rate"], f"{cell_rate['rate']:.0%}\nof {cell_rate['count']:,}")
        for name, cell_rate in rates.items()
    }
    if len(cells) > 1:
        _grid_heat_map(axes, [max(axis) for axis in zip(*cells, strict=True)], cells, "RdBu", -0.35, 1.35, offset=0)
    return len(cells) > 1


def compared(axes: Axes, runs: Sequence[RunFiles], metric: str, label: str) -> bool:
    """Draw one logged metric, with a line for each run."""
    for run in runs:
        steps, values = run.series(metric)
        if steps:
            _curve(axes, steps, values, shows_raw=False, color=_colour(run, runs), label=_legend(run, runs))
    _label_axes(axes, "step", label)
    return _has_curve(axes)


def _curve(axes: Axes, steps: Sequence[float], values: Sequence[float], shows_raw: bool = True, **style: Any) -> None:
    """Draw a series. A long one is drawn as its moving average, over the faint raw values if `shows_raw` is set."""
    if len(values) < _SMOOTHED_FROM:
        axes.plot(steps, values, marker=".", **style)
        return
    if shows_raw:
        axes.plot(steps, values, color=style["color"], alpha=0.2, linewidth=0.8)
    window = np.ones(len(values) // 10 | 1)
    axes.plot(steps, np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same"), **style)


def _has_curve(axes: Axes, beyond_start: bool = False) -> bool:
    """Return whether any line has two or more points.

    With `beyond_start`, the first point does not count: it belongs to the initial model, and says nothing of the run.
    """
    return any(np.size(line.get_xdata()) > 1 + beyond_start for line in axes.lines)


def _colour(run: RunFiles, runs: Sequence[RunFiles]) -> str:
    """Return the colour of a run, which is the same in every chart."""
    return f"C{[each.name for each in runs].index(run.name)}" if len(runs) > 1 else BLUE


def _legend(run: RunFiles, runs: Sequence[RunFiles]) -> str | None:
    """Return a run's label. It starts with a space, since matplotlib hides labels that start with an underscore."""
    return f" {run.name[-28:]}" if len(runs) > 1 else None


def _label_axes(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _stage_bands(axes: Axes, run: RunFiles) -> None:
    for number, stage in enumerate(run.stages):
        start = stage["first_step"] - 0.5
        axes.axvspan(start, start + stage["steps"], color=GREY, alpha=0.13 if number % 2 else 0.03, lw=0)
        if len(run.stages) <= _MAX_STAGE_LABELS:
            middle = start + stage["steps"] / 2
            transform = axes.get_xaxis_transform()
            axes.text(middle, 1.01, str(stage["stage"]), transform=transform, ha="center", color=GREY, size="small")


def _windows(run: RunFiles) -> list[Mapping[str, Any]]:
    """Return the run's `samples` events, or nothing if it has fewer than two of them or fewer than two bins."""
    windows: list[Mapping[str, Any]] = [*run.of_kind("samples")]
    return windows if len(windows) > 1 and len(run.settings["bins"]) > 1 else []


def _bin_heat_map(axes: Axes, run: RunFiles, values: Any, label: str, colours: str) -> None:
    """Draw `values`, of shape (windows, bins), as a heat map over the training steps.

    A window ends at its step, except that the window of a sampling round begins there.
    """
    names = run.settings["bins"]
    steps = [window["step"] for window in run.of_kind("samples")]
    is_by_round = (run.settings.get("online") or {"resample_every": "step"})["resample_every"] != "step"
    edges = [*steps, max(run.step, steps[-1] + 1)] if is_by_round else [0, *steps]
    mesh = axes.pcolormesh(edges, np.arange(len(names) + 1) - 0.5, values.T, cmap=colours)
    axes.figure.colorbar(mesh, label=label)
    shown = range(0, len(names), math.ceil(len(names) / _MAX_BIN_LABELS))
    axes.set_yticks(shown, [names[number][:24] for number in shown], parse_math=False)
    _label_axes(axes, "step", "prompt complexity")


def _grid_heat_map(
    axes: Axes,
    shape: Sequence[int],
    cells: Mapping[Any, tuple[float, str]],
    colours: str,
    low: float,
    high: float,
    offset: float,
) -> None:
    values = np.full((shape[1], shape[0]), np.nan)
    for (k, m), (value, text) in cells.items():
        values[m - 1, k - 1] = value
        if len(cells) <= _MAX_CELL_LABELS:
            axes.text(k, m + offset, text, ha="center", va="center", size="small")
    edges = [np.arange(bins + 1) + 0.5 for bins in shape]
    axes.pcolormesh(*edges, values, cmap=colours, vmin=low, vmax=high, edgecolors="white", linewidth=1.5)
    axes.invert_yaxis()
    axes.set(xlabel="prompt difficulty (1 is the easiest)", ylabel="pair difficulty (1 is the clearest)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
