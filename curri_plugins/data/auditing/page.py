"""Presents an audit's result as an HTML page, and as rows of text for the terminal."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from curri_plugins.base import rendering


def write_audit_page(result: Mapping[str, Any], path: Path) -> Path:
    charts = {} if _is_of_questions(result) else rendering.draw(_drawings(result["statistics"]))
    return rendering.write(
        "curri_plugins.data.auditing", "audit.html", path, result=result, facts=audit_rows(result), charts=charts
    )


def audit_rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a summary of an audit's result, as (label, text) rows."""
    found = result["statistics"]
    rows = [("read", f"{result['rows']:,} rows with {result['prompts']:,} prompts, as {result['reader']}")]
    unchecked = {"leaked": "leaks (--eval_data)"}
    if _is_of_questions(result):
        rows.append(("judge", f"{found['judge']}, with the answers in {found['answer_column']!r}"))
    else:
        rows += _preference_rows(found)
        unchecked |= {"truncated": "max_length (--tokenizer)", "suspect_label": "wrong labels (--model)"}
    if clean := [name for name, each in result["findings"].items() if not each["count"]]:
        rows.append(("none found", ", ".join(clean)))
    if skipped := [text for name, text in unchecked.items() if name not in result["findings"]]:
        rows.append(("not checked", ", ".join(skipped)))
    if cleaned := result.get("output"):
        unit = "questions" if _is_of_questions(result) else "pairs"
        dropped = "; ".join(f"{count:,} {reason}" for reason, count in cleaned["dropped"].items()) or "nothing"
        rows.append(("cleaned", f"{cleaned[unit]:,} {unit}, in {cleaned['path']}"))
        rows.append(("dropped", f"{dropped}, in {cleaned['dropped_path']}"))
    return rows


def _is_of_questions(result: Mapping[str, Any]) -> bool:
    return "judge" in result["statistics"]


def _preference_rows(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if found["longer_wins"] is not None:
        rows.append(("the longer one wins", f"{found['longer_wins']:.1%} of the comparisons of unequal length"))
    distributions = {f"characters, {side}": distribution for side, distribution in found["length"].items()}
    distributions |= {"gap in score": found["score_gap"], "tokens": found.get("tokens")}
    for title, each in distributions.items():
        if each:
            rows.append((title, f"{each['min']:,g} to {each['max']:,g}, median {each['median']:,g}"))
    if tokens := found.get("tokens"):
        rows.append(("max_length", f"{tokens['p95']:,} would fit 95% of the rows, and {tokens['p99']:,} would fit 99%"))
        if filled := tokens["prompts_that_fill_it"]:
            rows.append(("", f"in {filled:,} rows the prompt alone fills {tokens['max_length']:,}"))
    if found.get("held_out_accuracy") is not None:
        rows.append(("held-out accuracy", f"{found['held_out_accuracy']:.1%} after a brief training on other prompts"))
    return rows


def _drawings(statistics: Mapping[str, Any]) -> rendering.Drawings:
    return {
        "Length of the responses": functools.partial(
            _draw_histograms, distributions=statistics["length"], label="characters"
        ),
        "Gap in score between the best response and the worst": functools.partial(
            _draw_histograms, distributions={"": statistics["score_gap"]}, label="gap in score"
        ),
        "Length of a prompt with its response": functools.partial(
            _draw_token_lengths, distribution=statistics.get("tokens")
        ),
    }


def _draw_histograms(axes: Axes, distributions: Mapping[str, Any], label: str) -> bool:
    distributions = {
        name: distribution
        for name, distribution in distributions.items()
        if distribution and distribution["min"] < distribution["max"]
    }
    for (name, distribution), colour in zip(distributions.items(), (rendering.BLUE, rendering.ORANGE), strict=False):
        histogram = distribution["histogram"]
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, alpha=0.55, color=colour, label=name or None)
    axes.set(xlabel=f"{label}; the last bar has the tail", ylabel="count")
    return bool(distributions)


def _draw_token_lengths(axes: Axes, distribution: Mapping[str, Any] | None) -> bool:
    if not (distribution and _draw_histograms(axes, {"": distribution}, "tokens")):
        return False
    if distribution["max_length"] < 1.5 * distribution["histogram"]["edges"][-1]:
        axes.axvline(distribution["max_length"], color=rendering.ORANGE, label="max_length")
    axes.axvline(distribution["p95"], color=rendering.GREY, linestyle="--", label="fits 95%")
    return True
