"""Formats a run's held-out reward before and after training, for the terminal and for the report."""

import textwrap

from curri_plugins.base.files import Record
from curri_plugins.base.intervals import MIN_PROMPTS
from curri_plugins.base.text import as_table, counted

# The remark on any result from the prompts by which a run picked its best epoch.
OPTIMISTIC = "optimistic, since these prompts were used to choose the best weights"

_CONCLUSIONS = {
    "better": "Training helped",
    "worse": "Training did harm",
    "no_difference": "There is no detectable change",
    "too_few_prompts": f"Too few prompts for a verdict (it needs {MIN_PROMPTS})",
}


def describe_result(result: Record) -> str:
    """Return the lines with which a run ends: a heading, a table of the figures, and what follows from them."""
    if not result["figures"]:
        return " ".join(result["notes"])
    table = textwrap.indent(as_table(figure_table(result)), "  ")
    lines = [f"Held-out reward on {describe_prompts(result)}:", *map(str.rstrip, table.splitlines())]
    return "\n".join([*lines, *remarks(result)])


def describe_prompts(result: Record) -> str:
    """Say which prompts were sampled, as in "100 of the 2,000 prompts, with 4 samples each"."""
    count = result["prompts"]
    available = result["available_prompts"] or count
    prompts = counted(count, "prompt") if count == available else f"{count:,} of the {available:,} prompts"
    source = "" if result["dataset"] is None else f" of eval_dataset[{result['dataset']!r}]"
    return f"{prompts}{source}, with {counted(result['samples'], 'sample')} each"


def figure_table(result: Record) -> list[list[str]]:
    """Return a header, and a row for each figure."""
    figures = result["figures"]
    is_paired = "test" in figures[0]
    if is_paired:
        rows = [["", "before", "after", "change (paired 95% interval)"]]
    else:
        rows = [["", "after" if result["step"] else "initial weights"]]
    for figure in figures:
        row = [figure["name"], describe_value(figure["after"], figure)]
        if is_paired:
            row = [row[0], describe_value(figure["before"], figure), row[1], describe_change(figure)]
        if figure["prompts"] != result["prompts"]:
            row[-1] += f", on the {counted(figure['prompts'], 'prompt')} with a reward"
        rows.append(row)
    return rows


def remarks(result: Record) -> list[str]:
    """Return the conclusion from the first figure, the reasons to doubt it, and the notes on what was left out."""
    sentences = []
    figure = result["figures"][0]
    if test := figure.get("test"):
        counts = f"{figure['name']} rose on {counted(test['wins'], 'prompt')} and fell on {test['losses']:,}"
        sentences.append(f"{_CONCLUSIONS[test['outcome']]}: {counts}.")
    if result["chose_weights"]:
        sentences.append(f"The figures are {OPTIMISTIC}.")
    if result["trained_on"]:
        sentences.append(
            f"The training data has {result['trained_on']:,} of these prompts too, so they are not held out. To remove "
            "them, run curri audit TRAINING_FILE --eval_data EVALUATION_FILE --output train.jsonl."
        )
    return [*sentences, *result["notes"]]


def describe_value(value: float, figure: Record) -> str:
    return f"{value:.1%}" if figure["is_rate"] else f"{value:.4g}"


def describe_change(figure: Record) -> str:
    """Format a change with its interval, as in "+29.0 points (+21.3 to +36.1)"."""
    scale, form, unit = (100, "+.1f", " points") if figure["is_rate"] else (1, "+.3g", "")
    change, low, high = (format(scale * value, form) for value in (figure["change"], *figure["interval"]))
    return f"{change}{unit} ({low} to {high})"
