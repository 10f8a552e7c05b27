"""The audit as a page, and as rows of text."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from curri_plugins.base import rendering


def write_audit_page(result: Mapping[str, Any], path: Path) -> Path:
    statistics = result["statistics"]
    drawings: rendering.Drawings = {
        "Length of the responses": functools.partial(_histograms, spreads=statistics["length"], label="characters"),
        "Gap in score between the best response and the worst": functools.partial(
            _histograms, spreads={"": statistics["score_gap"]}, label="gap in score"
        ),
        "Length of a prompt with its response": functools.partial(_tokens, spread=statistics.get("tokens")),
    }
    return rendering.write(
        "curri_plugins.data.auditing",
        "audit.html",
        path,
        result=result,
        facts=audit_rows(result),
        charts=rendering.draw(drawings),
    )


def _histograms(axes: Axes, spreads: Mapping[str, Any], label: str) -> bool:
    spreads = {name: spread for name, spread in spreads.items() if spread and spread["min"] < spread["max"]}
    for (name, spread), colour in zip(spreads.items(), (rendering.BLUE, rendering.ORANGE), strict=False):
        histogram = spread["histogram"]
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, alpha=0.55, color=colour, label=name or None)
    axes.set(xlabel=f"{label}; the last bar has the tail", ylabel="count")
    return bool(spreads)


def _tokens(axes: Axes, spread: Mapping[str, Any] | None) -> bool:
    if not (spread and _histograms(axes, {"": spread}, "tokens")):
        return False
    if spread["max_length"] < 1.5 * spread["histogram"]["edges"][-1]:
        axes.axvline(spread["max_length"], color=rendering.ORANGE, label="max_length")
    axes.axvline(spread["p95"], color=rendering.GREY, linestyle="--", label="fits 95%")
    return True


def audit_rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    found, cleaned = result["statistics"], result.get("output")
    rows = [("read", f"{result['rows']:,} rows with {result['prompts']:,} prompts, as {result['reader']}")]
    if found["longer_wins"] is not None:
        rows.append(("the longer one wins", f"{found['longer_wins']:.1%} of the comparisons of unequal length"))
    spreads = {f"characters, {side}": spread for side, spread in found["length"].items()}
    spreads |= {"gap in score": found["score_gap"], "tokens": found.get("tokens")}
    for title, each in spreads.items():
        if each:
            rows.append((title, f"{each['min']:,g} to {each['max']:,g}, median {each['median']:,g}"))
    if tokens := found.get("tokens"):
        rows.append(("max_length", f"{tokens['p95']:,} would fit 95% of the rows, and {tokens['p99']:,} would fit 99%"))
        if filled := tokens["prompts_that_fill_it"]:
            rows.append(("", f"in {filled:,} rows the prompt alone fills {tokens['max_length']:,}"))
    if found.get("held_out_accuracy") is not None:
        rows.append(("held-out accuracy", f"{found['held_out_accuracy']:.1%} after a brief training on other prompts"))
    if clean := [name for name, each in result["findings"].items() if not each["count"]]:
        rows.append(("none found", ", ".join(clean)))
    unchecked = {
        "leaked": "leaks (--eval_data)",
        "truncated": "max_length (--tokenizer)",
        "suspect_label": "wrong labels (--model)",
    }
    if skipped := [text for name, text in unchecked.items() if name not in result["findings"]]:
        rows.append(("not checked", ", ".join(skipped)))
    if cleaned:
        dropped = "; ".join(f"{count:,} {reason}" for reason, count in cleaned["dropped"].items()) or "nothing"
        rows.append(("cleaned", f"{cleaned['pairs']:,} pairs, in {cleaned['path']}"))
        rows.append(("dropped", f"{dropped}, in {cleaned['dropped_path']}"))
    return rows
