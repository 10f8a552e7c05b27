"""The model card of an export."""

import re
from pathlib import Path

import yaml

from curri_plugins.evaluation.report.facts import facts_of
from curri_plugins.evaluation.report.figures import evaluation_rows
from curri_plugins.evaluation.report.runs import RunFiles
from curri_plugins.evaluation.report.verdict import judge_run, warnings_of

_PAPERS = {
    "2D-Curri-DPO: Two-Dimensional Curriculum Learning for Direct Preference Optimization (arXiv 2504.07856)": (
        "curriculum",
        "reference",
    ),
    "The Crucial Role of Samplers in Online Direct Preference Optimization (arXiv 2409.19605)": (
        "online sampling",
        "offline sampling",
    ),
}


def write_card(run: RunFiles, base: str | None, strength: float, path: Path) -> None:
    facts, verdict = facts_of(run), judge_run(run)
    method = run.settings.get("trainer", "").removesuffix("Trainer").lower()
    tags = [*filter(None, (method, "trl", "curri-plugins"))]
    metadata: dict[str, object] = {"library_name": "transformers", "tags": tags}
    if _is_on_the_hub(base):
        metadata["base_model"] = base
    if _is_on_the_hub(dataset := run.settings.get("dataset")):
        metadata["datasets"] = [dataset]
    # A folder's path says nothing to a reader elsewhere, and may name its owner.
    facts |= {name: Path(facts[name]).name for name in ("model", "dataset") if Path(facts.get(name, "")).is_absolute()}
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_text(run.name)}", ""]
    lines += ["Trained with TRL and curri-plugins. It loads with transformers alone.", ""]
    if strength != 1:
        lines += [
            f"These weights are {strength:g} of the way from the starting model to the trained one. What "
            "follows is of the trained one, unless it names a strength.",
            "",
        ]
    lines += [f"**{verdict.title}.** {_text(verdict.text)}", ""]
    lines += [f"- At step {event['step']:,}: {_text(event['message'])}\n" for event in warnings_of(run)]
    lines += ["## Methods and data", "", *_table(list(facts.items())), "## Held-out figures", ""]
    rows = evaluation_rows(found) if (found := run.latest_evaluation) else []
    rows += [(name, Path(found[name]).name) for name in ("data", "baseline") if found.get(name)]
    rows += [("judge", found["judge"].get("model") or found["judge"]["name"])] if found.get("judge") else []
    for metric, title in (("rewards/accuracies", "accuracy"), ("loss", "loss")):
        if value := run.validation(metric, ".3f"):
            rows.append((f"{title} on the trainer's evaluation set", value))
    lines += _table(rows) if rows else ["None were measured.", ""]
    used = {name for name, text in facts.items() if not text.startswith("fixed")}
    used -= {"curriculum"} if (run.settings.get("curriculum") or {}).get("selector") else set()
    if papers := [title for title, methods in _PAPERS.items() if used.intersection(methods)]:
        lines += ["## Papers", "", *(f"- {title}" for title in papers), ""]
    path.write_text("\n".join(lines), encoding="utf-8")


def _is_on_the_hub(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _table(rows: list[tuple[str, str]]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {_text(title)} | {_text(text)} |" for title, text in rows), ""]


def _text(value: object) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))
