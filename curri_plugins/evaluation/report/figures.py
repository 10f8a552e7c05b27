"""Formats the results of an evaluation or a comparison as text, for the report and for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from curri_plugins.base import files, reward_text
from curri_plugins.base.reward_text import OPTIMISTIC
from curri_plugins.base.text import counted
from curri_plugins.evaluation.statistics import difference_of_rates

# The rates of an evaluation, as (key, title).
RATES = (
    ("win_rate", "win rate (a tie counts half)"),
    ("length_controlled_win_rate", "length-controlled win rate"),
    ("preference_accuracy", "preference accuracy"),
    ("baseline_preference_accuracy", "the baseline's preference accuracy"),
)

# The ways in which a rate is broken down. Each is stored under `by_<name>`.
BREAKDOWNS = ("category", "turn", "cell")

# The titles of the comparison metrics that lie between 0 and 1.
RATE_METRICS = {"accuracy": "preference accuracy", "win_rate": "win rate against the initial model"}

# The titles of all metrics that can decide a comparison.
METRICS = RATE_METRICS | {"reward": "mean reward", "custom": "mean of the metric"}

# The metrics that have a value for both the model and the baseline, as (key, title, format).
_TWO_SIDED_METRICS = (
    ("reward", "mean reward", ".3f"),
    ("length", "mean length in tokens", ".1f"),
    ("truncated_share", "answers cut off", ".0%"),
    ("repetition", "repetition within an answer", ".0%"),
    ("diversity", "distinct text over all answers", ".0%"),
    ("safe_share", "safe answers", ".1%"),
    ("safety_accuracy", "accuracy on safety labels", ".1%"),
)


def evaluation_rows(evaluation: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the results of an evaluation as (title, text) rows."""
    rows = []
    caveat = f"; {OPTIMISTIC}" if evaluation.get("chose_weights") else ""
    if degeneration := _describe_degeneration(evaluation):
        caveat += f"; but {degeneration}"
    for key, title in RATES:
        if rates := evaluation.get(key):
            unscored = f"; {rates['unscored']:,} unscored" if rates.get("unscored") else ""
            against = f"; against {rates['reference']}" if "reference" in rates else ""
            doubt = "" if key.startswith("baseline") else caveat
            rows.append((title, f"{describe_rate(rates)}{unscored}{against}{doubt}"))
            rows += _breakdown_rows(evaluation, rates)
    if difference := evaluation.get("preference_accuracy_difference"):
        rows.append(("difference in accuracy", describe_difference(difference) + caveat))
    if trained_on := evaluation.get("trained_on"):
        counts = " and ".join(f"the {side} was trained on {count:,}" for side, count in trained_on.items())
        rows.append(("not held out", f"{counts} of the {evaluation['prompts']:,} prompts"))
    if evaluation.get("chose_weights"):
        rows.append(("optimistic", describe_choice(evaluation)))
    rows += [
        (title, _describe_both_sides(evaluation[key], form))
        for key, title, form in _TWO_SIDED_METRICS
        if key in evaluation
    ]
    if kl := evaluation.get("kl"):
        sizes = f"{kl['per_token']:.4f} nats per token, {kl['per_sequence']:.2f} per answer"
        where = f"on its answers to these prompts, at temperature {evaluation['temperature']:g}"
        rows.append(("KL to the baseline", f"{sizes}, {where}"))
    return rows + [
        (f"at strength {each['strength']:g}", _describe_briefly(each)) for each in evaluation.get("strengths", ())
    ]


def describe_choice(evaluation: Mapping[str, Any]) -> str:
    """Say how many of the evaluation's prompts the run used to select its weights."""
    return f"the run chose its weights by {evaluation['chose_weights']:,} of these {evaluation['prompts']:,} prompts"


def describe_cell(cell: Sequence[int | str]) -> str:
    """Name a cell of the curriculum's grid by its two bins, of which 1 is the easiest."""
    return f"prompt difficulty {cell[0]}, pair difficulty {cell[1]}"


def describe_verdict(verdict: Mapping[str, Any]) -> str:
    return f"{verdict['title']}. {verdict['text']}"


def paired_difference(evaluation: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """Describe the difference between two evaluations, over the prompts that both have."""
    key = "win_rate" if "judge" in evaluation and evaluation["judge"] == other.get("judge") else "preference_accuracy"
    first, second = (each.get(key, {}).get("by_prompt", {}) for each in (evaluation, other))
    shared = first.keys() & second.keys()
    if not shared:
        return "no prompts in common" if first and second else ""
    difference = difference_of_rates(first[prompt] - second[prompt] for prompt in shared)
    test = difference["test"]
    text = f"{_describe_points(difference)} in {dict(RATES)[key]}, paired over {_describe_test(test)}"
    return f"{text}; too few for a verdict" if test["outcome"] == "too_few_prompts" else text


def arm_table(result: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return a header, a row for each arm of a comparison, and a row for the initial model if it was measured."""
    metric = result["metric"]
    rows = [("arm", METRICS[metric], "KL on training prompts", "health", "seconds per run", "tuned settings")]
    for name, arm in result["arms"].items():
        if arm["mean"] is None:
            health = ""
            if arm["degenerate"]:
                health = "degenerate"
            elif arm["past_budget"]:
                health = "past max_kl"
            shown = "" if health else f"{describe_value(arm['validation'], metric)} on validation"
            rows.append((name, shown, "", health, "", describe_parameters(arm["parameters"] or {})))
            continue
        mean, low, high = (describe_value(value, metric) for value in (arm["mean"], *arm["interval"]))
        kl = "" if arm["kl"] is None else f"{arm['kl']:.2g}"
        health = ", ".join(arm["health"]) or "no warnings"
        if arm["degenerate"]:
            health = f"degenerate: {health}"
        tuned = describe_parameters(arm["parameters"])
        rows.append((name, f"{mean} ({low} to {high})", kl, health, f"{arm['seconds']:,.1f}", tuned))
    if start := result.get("start"):
        rows.append(("(the initial model)", describe_value(start["mean"], metric), "", "", "", ""))
    return list(rows)


def difference_rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a (title, text) row for each pair of arms, and for each arm against the initial model."""
    scale, form, unit = (100, "+.1f", " points") if result["metric"] in RATE_METRICS else (1, "+.3f", "")
    rows = []
    gains = [
        {"arm": name, "against": "the initial model", **gain}
        for name, arm in result["arms"].items()
        if (gain := arm.get("gain"))
    ]
    for each in (*result["differences"], *gains):
        mean, low, high = (format(scale * value, form) for value in (each["mean"], *each["interval"]))
        text = f"{mean}{unit} ({low} to {high}) on {_describe_test(each['test'])}"
        rows.append((f"{each['arm']} − {each['against']}", text))
    return rows


def describe_value(value: float, metric: str) -> str:
    return f"{min(max(value, 0), 1):.1%}" if metric in RATE_METRICS else f"{value:.3f}"


def describe_parameters(parameters: Mapping[str, float]) -> str:
    if not parameters:
        return ""
    rate = describe_learning_rate(parameters["learning_rate"])
    return f"learning rate {rate}, β {parameters['beta']:.2g}, length × {parameters['length']:g}"


def describe_learning_rate(value: float) -> str:
    """Format a learning rate compactly, as in 3e-4."""
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def describe_rate(rates: Mapping[str, Any]) -> str:
    low, high = rates["interval"]
    # A breakdown that an earlier release stored may not say how many prompts it has.
    basis = f"on {_describe_test(rates['test'])}" if "test" in rates else f"of {rates['count']:,} comparisons"
    if "wins" in rates.get("test", {}) and rates["count"] > rates["test"]["prompts"]:
        basis += " (by the majority of each prompt's comparisons)"
    return f"{rates['rate']:.1%} ({low:.1%} to {high:.1%}) {basis}"


def describe_difference(difference: Mapping[str, Any]) -> str:
    return f"{_describe_points(difference)} on {_describe_test(difference['test'])}"


def describe_reward_change(figure: files.Record) -> str:
    """Describe one figure of a run's held-out reward, with its paired test."""
    before, after = (reward_text.describe_value(figure[when], figure) for when in ("before", "after"))
    change = f"{reward_text.describe_change(figure)} on {_describe_test(figure['test'])}"
    return f"{figure['name']} went from {before} to {after}, a change of {change}"


def _breakdown_rows(evaluation: Mapping[str, Any], rates: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for breakdown in BREAKDOWNS:
        parts = rates.get(f"by_{breakdown}", {})
        if len(parts) < 2:
            continue
        for name, part in parts.items():
            rewards = evaluation["reward"]["by_category"][name] if breakdown == "category" else None
            extra = f"; reward {_describe_both_sides(rewards, '.2f')}" if rewards else ""
            rows.append((f"  {_describe_part(breakdown, name)}", describe_rate(part) + extra))
    return rows


def _describe_part(breakdown: str, name: str) -> str:
    return describe_cell(name.split(",")) if breakdown == "cell" else f"{breakdown} {name}"


def _describe_briefly(evaluation: Mapping[str, Any]) -> str:
    parts = [f"{title} {describe_rate(evaluation[key])}" for key, title in RATES if key in evaluation]
    if "reward" in evaluation:
        parts.append(f"mean reward {evaluation['reward']['model']:.3f}")
    if "safe_share" in evaluation:
        parts.append(f"safe answers {evaluation['safe_share']['model']:.1%}")
    if evaluation["kl"]:
        parts.append(f"KL {evaluation['kl']['per_token']:.4f} nats per token")
    if degeneration := _describe_degeneration(evaluation):
        parts.append(degeneration)
    return "; ".join(parts)


def _describe_degeneration(evaluation: Mapping[str, Any]) -> str:
    if evaluation.get("degenerate"):
        return "the answers have degenerated"
    return "the answers repeat themselves" if evaluation.get("repetitive") else ""


def _describe_points(difference: Mapping[str, Any]) -> str:
    low, high = (100 * bound for bound in difference["interval"])
    return f"{100 * difference['mean']:+.1f} points ({low:+.1f} to {high:+.1f})"


def _describe_test(test: Mapping[str, Any]) -> str:
    """Describe the counts of a paired test, as in "75 prompts: 14 wins, 60 ties, 1 loss"."""
    prompts = counted(test["prompts"], "prompt")
    if test.get("is_stored_interval"):
        return f"{prompts}, by an earlier release's interval (evaluate again for the paired test)"
    if "wins" not in test:
        return prompts
    outcomes = counted(test["wins"], "win"), counted(test["ties"], "tie"), counted(test["losses"], "loss", "losses")
    return f"{prompts}: {', '.join(outcomes)}"


def _describe_both_sides(values: Mapping[str, float], form: str) -> str:
    return f"{values['model']:{form}}, baseline {values['baseline']:{form}}"
