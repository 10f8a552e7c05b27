"""The plots. Each draws on the axes that it is given, and returns False if the run has under two points for it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from curri_plugins.base.rendering import BLUE, GREY, ORANGE
from curri_plugins.evaluation.report.runs import RunFiles

_SMOOTHED_FROM = 30
_MAX_BIN_LABELS = 12


def grid(axes: Axes, run: RunFiles) -> bool:
    if not run.traversals or len((plan := run.traversals[-1])["cells"]) < 2 or plan["cells"][0]["passes"] is None:
        return False  # With no passes planned, the selector has no path.
    cells = {tuple(cell["cell"]): (cell["rows"], f"{cell['rows']:,} rows") for cell in plan["cells"]}
    _heat_map(axes, plan["grid"], cells, "Blues", 0, 1.7 * max(rows for rows, _ in cells.values()), offset=0.33)
    for start, end in itertools.pairwise(cells):
        arrow = {"arrowstyle": "-|>", "color": ORANGE, "shrinkA": 9, "shrinkB": 9, "lw": 1.4}
        axes.annotate("", end, start, arrowprops=arrow | {"connectionstyle": "arc3,rad=0.12"})
    for cell in plan["cells"] if len(cells) <= 36 else ():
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
    _map_of_bins(axes, run, responses / responses.sum(1, keepdims=True), "share of the sampled responses", "Blues")
    return True


def reward_by_bin(axes: Axes, run: RunFiles) -> bool:
    if not (windows := _windows(run)):
        return False
    _map_of_bins(axes, run, np.array([window["rewards"] for window in windows], float), "mean reward", "viridis")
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
    _label(axes, "step", "loss")
    return True


def logged(axes: Axes, run: RunFiles, metrics: Mapping[str, str], label: str) -> bool:
    """Each of `metrics`, which map to their legends, with its value on the evaluation set."""
    for (metric, legend), colour in zip(metrics.items(), (BLUE, ORANGE), strict=False):
        _curve(axes, *run.series(metric), color=colour, label=legend)
        if (validation := run.series(f"eval_{metric}"))[0]:
            title = "validation" if len(metrics) == 1 else f"{legend}, validation"
            axes.plot(*validation, "D--", color=colour if len(metrics) > 1 else ORANGE, mec="white", label=title)
    if not _has_curve(axes):
        return False
    if updates := [event["step"] for event in run.of_kind("reference_update")]:
        place = axes.get_xaxis_transform()
        axes.vlines(updates, 0, 0.05, transform=place, color=GREY, linewidth=1.5, label="reference update")
    _label(axes, "step", label)
    return True


def kl_to_start(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    for run in runs:
        if (checks := run.kl_to_start())[0]:
            axes.plot(*checks, marker="o", color=_colour(run, runs), label=_legend(run, runs))
    is_drawn = _has_curve(axes, beyond_start=len(runs) == 1 and bool(runs[0].health))
    if len(runs) == 1 and (budget := (runs[0].settings.get("health") or {}).get("max_kl")):
        axes.axhline(budget, color=GREY, linestyle="--", label="max_kl")
    _label(axes, "step", "nats per token")
    return is_drawn


def sample_text(axes: Axes, run: RunFiles) -> bool:
    axes.plot(*run.checked("repetition"), marker="o", color=ORANGE, label="repeated within a sample")
    axes.plot(*run.checked("diversity"), marker="o", color=BLUE, label="distinct over all")
    _label(axes, "step", "share of bigrams")
    axes.set_ylim(-0.03, 1.03)
    return _has_curve(axes, beyond_start=True)


def kl(axes: Axes, run: RunFiles) -> bool:
    checks, updates = run.of_kind("kl"), [event["step"] for event in run.of_kind("reference_update")]
    if len(checks) < 2 and len(updates) < 2:
        return False
    _stage_bands(axes, run)
    if checks:
        axes.plot([c["step"] for c in checks], [c["kl"] for c in checks], color=BLUE, marker="o", label="KL")
    if checks and checks[0]["threshold"] is not None:
        axes.axhline(checks[0]["threshold"], color=GREY, linestyle="--", label="threshold")
    if updates:
        axes.vlines(updates, 0, 1, transform=axes.get_xaxis_transform(), color=ORANGE, label="reference update")
    _label(axes, "step", "KL to the reference (nats)")
    axes.set_ylim(bottom=0)
    return True


def reward(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    for run in runs:
        if rounds := run.of_kind("round"):
            points = [event["round"] for event in rounds], [event["reward"] for event in rounds]
            _curve(axes, *points, color=_colour(run, runs), label=_legend(run, runs))
    _label(axes, "round", "mean reward of the responses")
    return _has_curve(axes)


def reward_against_kl(axes: Axes, run: RunFiles) -> bool:
    """The judge's reward of each round, or else the margin. KL is interpolated between the health checks."""
    (steps, kls), label = run.kl_to_start(), "mean reward of the round"
    points = [(event["step"], event["reward"]) for event in run.of_kind("round")]
    if not points:  # Against a reference that moves, only the validation margin is one to the start.
        metric = "eval_rewards/margins" if run.of_kind("reference_update") else "rewards/margins"
        points, label = list(zip(*run.series(metric), strict=True)), "margin in implicit reward"
    points = [(step, value) for step, value in points if steps and step <= steps[-1]]
    if len(steps) < 3 or len(points) < 2:
        return False
    at, values = zip(*points, strict=True)
    _curve(axes, np.interp(at, steps, kls).tolist(), list(values), color=BLUE)
    axes.set(xlabel="KL to the starting model (nats per token)", ylabel=label)
    return True


def held_out_reward_against_kl(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    """One line for the evaluations of a run that have the same data, judge and baseline."""
    for run in runs:
        lines: dict[str, list[tuple[float, float]]] = {}
        for found in run.evaluations.values():
            if found.get("kl") and "reward" in found:
                points = lines.setdefault(str([found.get(n) for n in ("data", "judge", "baseline")]), [])
                points += [] if points else [(0.0, found["reward"]["baseline"])]
                points.append((found["kl"]["per_token"], found["reward"]["model"]))
        for points in lines.values():
            axes.plot(*zip(*points, strict=True), marker="o", color=_colour(run, runs), label=_legend(run, runs))
    axes.set(xlabel="KL to the baseline (nats per token)", ylabel="mean held-out reward")
    return len(axes.lines) > 1 or _has_curve(axes, beyond_start=True)


def by_strength(axes: Axes, runs: Sequence[RunFiles]) -> bool:
    """Of each run's latest evaluation that has strengths: the reward if all have one judge, or else the accuracy."""
    measured = [(run, found) for run in runs for found in run.evaluations_with_strengths[-1:]]
    judges = [found.get("judge") for _, found in measured]
    has_rewards = all(judge and judge == judges[0] for judge in judges)
    key, part = ("reward", "model") if has_rewards else ("preference_accuracy", "rate")
    for run, found in measured:
        shown = {each["strength"]: each for each in ({"strength": 1, **found}, *found["strengths"])}
        points = {
            strength: (each["kl"]["per_token"], each[key][part])
            for strength, each in sorted(shown.items())
            if each["kl"] and key in each
        }
        if points:
            line = [(0.0, found["reward"]["baseline"] if has_rewards else 0.5), *points.values()]
            axes.plot(*zip(*line, strict=True), marker="o", color=_colour(run, runs), label=_legend(run, runs))
        for strength, point in points.items():
            axes.annotate(f"{strength:g}", point, (4, 4), textcoords="offset points", color=GREY, size="small")
    label = "mean held-out reward" if has_rewards else "held-out preference accuracy"
    axes.set(xlabel="KL to the starting model (nats per token)", ylabel=label)
    return bool(axes.lines)


def rates_by_cell(axes: Axes, rates: Mapping[str, Mapping[str, Any]]) -> bool:
    cells = {
        tuple(map(int, name.split(","))): (found["rate"], f"{found['rate']:.0%}\nof {found['count']:,}")
        for name, found in rates.items()
    }
    if len(cells) > 1:
        _heat_map(axes, [max(axis) for axis in zip(*cells, strict=True)], cells, "RdBu", -0.35, 1.35, offset=0)
    return len(cells) > 1


def compared(axes: Axes, runs: Sequence[RunFiles], metric: str, label: str) -> bool:
    for run in runs:
        if (series := run.series(metric))[0]:
            _curve(axes, *series, shows_raw=False, color=_colour(run, runs), label=_legend(run, runs))
    _label(axes, "step", label)
    return _has_curve(axes)


def _curve(axes: Axes, steps: Sequence[float], values: Sequence[float], shows_raw: bool = True, **style: Any) -> None:
    """A long series is drawn as its moving average."""
    if len(values) < _SMOOTHED_FROM:
        axes.plot(steps, values, marker=".", **style)
        return
    if shows_raw:
        axes.plot(steps, values, color=style["color"], alpha=0.2, linewidth=0.8)
    window = np.ones(len(values) // 10 | 1)
    axes.plot(steps, np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same"), **style)


def _has_curve(axes: Axes, beyond_start: bool = False) -> bool:
    """With `beyond_start`, a line's first point is the starting model's, and so says nothing of the run."""
    return any(np.size(line.get_xdata()) > 1 + beyond_start for line in axes.lines)


def _colour(run: RunFiles, runs: Sequence[RunFiles]) -> str:
    """A run has the same in every chart."""
    return f"C{[each.name for each in runs].index(run.name)}" if runs[1:] else BLUE


def _legend(run: RunFiles, runs: Sequence[RunFiles]) -> str | None:
    return f" {run.name[-28:]}" if runs[1:] else None  # A label that begins with _ would be left out.


def _label(axes: Axes, counted: str, measured: str) -> None:
    axes.set(xlabel=counted, ylabel=measured)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _stage_bands(axes: Axes, run: RunFiles) -> None:
    for number, stage in enumerate(run.stages):
        start = stage["first_step"] - 0.5
        axes.axvspan(start, start + stage["steps"], color=GREY, alpha=0.13 if number % 2 else 0.03, lw=0)
        if len(run.stages) <= 27:
            middle, place = start + stage["steps"] / 2, axes.get_xaxis_transform()
            axes.text(middle, 1.01, str(stage["stage"]), transform=place, ha="center", color=GREY, size="small")


def _windows(run: RunFiles) -> list[Mapping[str, Any]]:
    windows: list[Mapping[str, Any]] = [*run.of_kind("samples")]
    return windows if len(windows) > 1 and len(run.settings["bins"]) > 1 else []


def _map_of_bins(axes: Axes, run: RunFiles, values: Any, label: str, colours: str) -> None:
    """`values` is (windows, bins). A window ends at its step; a round's begins there."""
    names, steps = run.settings["bins"], [window["step"] for window in run.of_kind("samples")]
    is_by_round = (run.settings.get("online") or {"resample_every": "step"})["resample_every"] != "step"
    edges = [*steps, max(run.step, steps[-1] + 1)] if is_by_round else [0, *steps]
    mesh = axes.pcolormesh(edges, np.arange(len(names) + 1) - 0.5, values.T, cmap=colours)
    axes.figure.colorbar(mesh, label=label)
    shown = range(0, len(names), -(-len(names) // _MAX_BIN_LABELS))
    axes.set_yticks(shown, [names[number][:24] for number in shown], parse_math=False)
    _label(axes, "step", "prompt complexity")


def _heat_map(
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
        if len(cells) <= 36:
            axes.text(k, m + offset, text, ha="center", va="center", size="small")
    edges = [np.arange(bins + 1) + 0.5 for bins in shape]
    axes.pcolormesh(*edges, values, cmap=colours, vmin=low, vmax=high, edgecolors="white", linewidth=1.5)
    axes.invert_yaxis()
    axes.set(xlabel="prompt complexity: simple → complex", ylabel="pairs: close ← clear")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
