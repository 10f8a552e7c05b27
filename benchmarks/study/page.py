"""The study's tables and plots: in full beside the results, and in short in `docs/evidence.md`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.study import sentiment, solvable, verifiable
from benchmarks.study.protocol import BASELINES, TASKS
from curri_plugins.base import files
from curri_plugins.base.rendering import BLUE, GREY
from curri_plugins.evaluation.report.figures import describe_parameters

RESULTS = Path(__file__).resolve().parents[1] / "results"
EVIDENCE = Path(__file__).resolve().parents[2] / "docs" / "evidence.md"

_TITLES = {name: task.title for tasks in (verifiable.TASKS, TASKS) for name, task in tasks.items()}
_IN_SHORT = {*BASELINES, "curriculum", "kl_adaptive", "on_policy", "mix_p", "groups", "replay", "replay_t1"}
_IN_SHORT |= {"kl_budget", "margin", "margin+drop", "curriculum+kl", "groups_hard", "all_pairs_long"}
_PARTS = {"reward": "reward", "vader": "VADER's score"}


@dataclass(frozen=True)
class Unit:
    """How a task's metric is shown."""

    name: str
    scale: float
    digits: int

    def value(self, found: float) -> str:
        return f"{self.scale * found:.{self.digits}f}".replace("-", "−")

    def difference(self, found: Sequence | None) -> str:
        """Bold where the interval excludes 0."""
        if found is None:
            return ""
        mean, (low, high) = found
        text = f"{self.scale * mean:+.{self.digits}f} ± {abs(self.scale) * (high - mean):.{self.digits}f}"
        return (f"**{text}**" if low * high > 0 else text).replace("-", "−")


def unit_of(task: str) -> Unit:
    if task in verifiable.TASKS:
        return Unit("pass rate, %", 100, 1)
    units = {solvable.NegativeGap: Unit("gap", -1, 3), sentiment.Objective: Unit("reward − β · KL", 1, 3)}
    return units.get(TASKS[task].metric, Unit("accuracy, %", 100, 1))


def table(task: str, summary: files.Record, is_full: bool) -> str:
    if "target_auto" in summary["arms"] and not is_full:
        return _table_of_targets(unit_of(task), summary)
    if task in verifiable.TASKS:
        return _table_of_pass_rates(unit_of(task), summary, is_full)
    unit, baselines, rows = unit_of(task), TASKS[task].baselines, []
    header = ["arm", unit.name, *(f"against `{name}`" for name in baselines)]
    has_controls = is_full or not baselines
    header += ["control", "against it"] * has_controls + ["tuned", "KL a token", "seconds", "health"] * is_full
    for name, arm in summary["arms"].items():
        if arm["mean"] is None:
            rows.append([f"`{name}`", "degenerate", *[""] * (len(header) - 2)])
        elif is_full or name in _IN_SHORT or not baselines:
            row = [f"`{name}`", unit.value(arm["mean"]), *(unit.difference(arm["against"].get(b)) for b in baselines)]
            control = [
                f"`{arm['control']}`" if arm["control"] else "",
                unit.difference(arm["against"].get(arm["control"])),
            ]
            run = [describe_parameters(arm["parameters"]), f"{arm['kl']:.2f}", f"{arm['seconds']:.0f}"]
            rows.append(row + control * has_controls + [*run, ", ".join(arm["health"])] * is_full)
    return _markdown(header, rows)


def _table_of_pass_rates(unit: Unit, summary: files.Record, is_full: bool) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        row = [f"`{name}`", f"{arm['responses']:,.0f}", f"{100 * arm['tied_share']:.0f}", unit.value(arm["mean"])]
        row.append(unit.difference(arm["against"].get(arm["control"])))
        tried = ", ".join(f"{rate:g} and {beta:g}: {unit.value(value)}" for rate, beta, value in arm["trials"])
        rows.append([*row, "{learning_rate:g} and {beta:g}".format(**arm["parameters"]), tried] if is_full else row)
    header = ["arm", "responses", "tied prompts, %", unit.name, "against shuffling on all responses"]
    return _markdown([*header, "learning rate and β", "trials"] if is_full else header, rows)


def _table_of_targets(unit: Unit, summary: files.Record) -> str:
    rows, tuned = [], summary["arms"]["target_auto"]["control"]
    start = summary["start"]["mean"] if isinstance(summary["start"], dict) else summary["start"]
    for name, arm in summary["arms"].items():
        kls, gain = arm["kl_by_seed"], (arm["mean"] - start) / (summary["arms"][tuned]["mean"] - start)
        row = [f"`{name}`", f"{min(kls):.2g} to {max(kls):.2g}", unit.value(arm["mean"])]
        parts = [f"{fmean(run[part] for run in arm['parts']):.2f}" for part in _PARTS] if "parts" in arm else []
        rows.append([*row, unit.difference(arm["against"].get(tuned)), f"{100 * gain:.0f}", *parts])
    header = ["arm", "KL a token, by seed", unit.name, "against tuned", "% of its gain"]
    return _markdown([*header, *(_PARTS.values() if parts else ())], rows)


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def plot(task: str, summary: files.Record, path: Path) -> None:
    """Each seed of each arm, the best arm first."""
    unit = unit_of(task)
    arms = sorted(((arm["mean"], name, arm["by_seed"]) for name, arm in summary["arms"].items() if arm["by_seed"]))
    figure = Figure(figsize=(7, 0.9 + 0.22 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for place, (mean, name, seeds) in enumerate(arms):
        colour = BLUE if summary["arms"][name]["control"] else GREY
        axes.plot([unit.scale * seed for seed in seeds], [place] * len(seeds), ".", color=colour, alpha=0.4)
        axes.plot(unit.scale * mean, place, "|", color=colour, markersize=12, markeredgewidth=2)
    axes.set_yticks(range(len(arms)), [name for _, name, _ in arms])
    axes.set(xlabel=f"{unit.name} on the test prompts: each seed, and the mean", ylim=(-0.6, len(arms) - 0.4))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.15)
    figure.savefig(path, dpi=90)


def plot_against_kl(summary: files.Record, path: Path) -> None:
    """The reward that was trained on, and a score that was not, for each run and for the starting model."""
    figure, arms = Figure(figsize=(8, 3), layout="constrained"), summary["arms"]
    points = {"start": next(iter(arms.values()))["parts_at_start"]} | {name: arm["parts"] for name, arm in arms.items()}
    for axes, (part, label) in zip(figure.subplots(1, len(_PARTS)), _PARTS.items(), strict=True):
        for name, runs in points.items():
            axes.plot([run["kl"] for run in runs], [run[part] for run in runs], ".", label=name)
        axes.set(xlabel="KL of a response on the test prompts, in nats", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=90)


def summaries(results: Path) -> dict[str, files.Record]:
    return {name: files.read_json(path) for name in _TITLES if (path := results / f"{name}.json").exists()}


def full_tables(results: Path) -> str:
    parts = ["# Every arm of the study", "[The study's page](../../docs/evidence.md) explains these tables."]
    for name, summary in summaries(results).items():
        parts += [f"## {_TITLES[name]}", table(name, summary, is_full=True)]
    return "\n\n".join(parts) + "\n"


def with_tables(text: str, results: Path) -> str:
    """A task's table goes between `<!-- task -->` and `<!-- /task -->`."""
    for name, summary in summaries(results).items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)"
        text = re.sub(between, table(name, summary, is_full=False) + "\n", text, flags=re.DOTALL)
    return text


def write(results: Path) -> None:
    """Only the project's own results go into its manual."""
    files.write_bytes(results / "README.md", full_tables(results).encode())
    for name, summary in summaries(results).items():
        if any("parts" in arm for arm in summary["arms"].values()):
            plot_against_kl(summary, results / f"{name}.png")
        else:
            plot(name, summary, results / f"{name}.png")
    if results.resolve() == RESULTS:
        files.write_bytes(EVIDENCE, with_tables(EVIDENCE.read_text(encoding="utf-8"), results).encode())
