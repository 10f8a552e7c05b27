"""The study's tables in full, beside the results, and the writing of `docs/evidence.md`."""

import re
from pathlib import Path
from statistics import fmean

from benchmarks.study import online, overview, papers, plots, pretrained, protocol, verifiable, whole
from benchmarks.study.cells import PARTS, Unit, against_control, markdown, share_of_gain, span, unit_of
from curri_plugins.base import files
from curri_plugins.evaluation.report.figures import describe_parameters

RESULTS = Path(__file__).resolve().parents[1] / "results"
EVIDENCE = Path(__file__).resolve().parents[2] / "docs" / "evidence.md"

_TITLES = {whole.NAME: whole.TITLE, pretrained.NAME: pretrained.TITLE} | {
    name: task.title for name, task in (online.TASKS | verifiable.TASKS | protocol.TASKS | papers.TASKS).items()
}


def table(task: str, summary: files.Record) -> str:
    if task == whole.NAME:
        return _table_of_searches(summary)
    if task == pretrained.NAME:
        return overview.pretrained({task: summary})
    if task in online.TASKS:
        return _table_of_settings(unit_of(task), summary)
    if "target_auto" in summary["arms"] or task in papers.TASKS:
        return _table_of_targets(unit_of(task), summary)
    if task in verifiable.TASKS:
        return _table_of_pass_rates(unit_of(task), summary)
    unit, baselines, rows = unit_of(task), protocol.TASKS[task].baselines, []
    for name, arm in summary["arms"].items():
        row = [f"`{name}`", unit.value(arm["mean"]), *(unit.difference(arm["against"].get(b)) for b in baselines)]
        row += [f"`{arm['control']}`" if arm["control"] else "", unit.difference(against_control(arm))]
        row += [describe_parameters(arm["parameters"]), f"{arm['kl']:.2f}", f"{arm['seconds']:.0f}"]
        rows.append([*row, ", ".join(arm["health"])])
    header = ["arm", unit.name, *(f"against `{name}`" for name in baselines), "control", "against it"]
    return markdown([*header, "tuned", "KL per token", "seconds", "health"], rows)


def _table_of_searches(summary: files.Record) -> str:
    rows = []
    for task, each in summary["tasks"].items():
        tuned, ours = (each["arms"][name] for name in ("tuned", whole.NAME))
        row = [f"`{task}`", describe_parameters(each["parameters"]), f"{tuned['seconds']:.0f}"]
        seeds = (", ".join(map(unit_of(task).value, arm["by_seed"])) for arm in (tuned, ours))
        rows.append([*row, *seeds, *(", ".join(arm["health"]) for arm in (tuned, ours))])
    return markdown(["task", "tuned", "seconds of one run", "its seeds", "ours", "its health", "ours"], rows)


def _table_of_settings(unit: Unit, summary: files.Record) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        row = [name, f"{arm['responses']:,.0f}", ", ".join(map(unit.value, arm["by_seed"]))]
        rows.append([*row, unit.difference(arm["against_first"]), f"{arm['kl']:.2f}", ", ".join(arm["health"])])
    return markdown(
        ["arm", "judge calls", f"{unit.name}, by seed", "against the first", "KL per token", "health"], rows
    )


def _table_of_pass_rates(unit: Unit, summary: files.Record) -> str:
    rows = []
    for name, arm in summary["arms"].items():
        row = [f"`{name}`", f"{arm['responses']:,.0f}", f"{100 * arm['tied_share']:.0f}", unit.value(arm["mean"])]
        row += [unit.difference(against_control(arm)), "{learning_rate:g} and {beta:g}".format(**arm["parameters"])]
        rows.append([*row, ", ".join(f"{rate:g} and {beta:g}: {unit.value(at)}" for rate, beta, at in arm["trials"])])
    header = ["arm", "responses", "tied prompts, %", unit.name, "against shuffling on all responses"]
    return markdown([*header, "learning rate and β", "trials"], rows)


def _table_of_targets(unit: Unit, summary: files.Record) -> str:
    rows, parts = [], {name: PARTS[name] for name in summary.get("parts_at_start", ())}
    for name, arm in summary["arms"].items():
        row = [f"`{name}`", span(arm["kl_by_seed"]), unit.value(arm["mean"])]
        row += [f"`{arm['control']}`" if arm["control"] else "", unit.difference(against_control(arm))]
        means = (each.value(fmean(arm["parts"][part])) for part, each in parts.items())
        rows.append([*row, share_of_gain(summary, arm), *means, ", ".join(arm.get("health", ()))])
    header = ["arm", "KL per token, by seed", unit.name, "control", "against it", "% of its gain"]
    return markdown([*header, *(each.name for each in parts.values()), "health"], rows)


def summaries(results: Path) -> dict[str, files.Record]:
    return {name: files.read_json(path) for name in _TITLES if (path := results / f"{name}.json").exists()}


def full_tables(results: Path) -> str:
    parts = ["# Every arm of the study", "[The study's page](../../docs/evidence.md) explains these tables."]
    for name, summary in summaries(results).items():
        parts += [f"## {_TITLES[name]}", table(name, summary)]
    return "\n\n".join(parts) + "\n"


def with_tables(text: str, results: Path) -> str:
    """A short table goes between `<!-- name -->` and `<!-- /name -->`."""
    found = summaries(results)
    between = r"(?<=<!-- )(\w+) -->\n.*?(?=<!-- /\1 -->)"
    return re.sub(between, lambda match: f"{match[1]} -->\n{overview.TABLES[match[1]](found)}\n", text, flags=re.DOTALL)


def write(results: Path) -> None:
    """Only the project's own results go into its manual."""
    files.write_bytes(results / "README.md", full_tables(results).encode())
    if summary := summaries(results).get("sentiment"):
        plots.plot_against_kl(summary, results / "sentiment.png")
    if results.resolve() == RESULTS:
        plots.plot_no_settings(summaries(results)[whole.NAME], results / f"{whole.NAME}.png")
        files.write_bytes(EVIDENCE, with_tables(EVIDENCE.read_text(encoding="utf-8"), results).encode())
