"""The figures of an evaluation or a comparison as rows of text, for the page and for the terminal."""

from collections.abc import Mapping
from typing import Any

from curri_plugins.evaluation.statistics import difference_of_rates

RATES = (
    ("win_rate", "adjusted win rate"),
    ("length_controlled_win_rate", "length-controlled win rate"),
    ("preference_accuracy", "preference accuracy"),
    ("baseline_preference_accuracy", "the baseline's preference accuracy"),
)
BREAKDOWNS = ("category", "turn", "cell")
SHARES = {"accuracy": "preference accuracy", "win_rate": "win rate against the start"}
METRICS = SHARES | {"reward": "mean reward", "custom": "mean of the metric"}
"""By which a comparison is decided."""
_BOTH = (
    ("reward", "mean reward", ".3f"),
    ("length", "mean length in tokens", ".1f"),
    ("truncated_share", "answers cut off", ".0%"),
    ("repetition", "repetition within an answer", ".0%"),
    ("diversity", "distinct text over all answers", ".0%"),
    ("safe_share", "safe answers", ".1%"),
    ("safety_accuracy", "accuracy on safety labels", ".1%"),
)


def evaluation_rows(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    caveat = "; optimistic, since these prompts chose the weights" if found.get("chose_weights") else ""
    if fault := _fault_of_answers(found):
        caveat += f"; but {fault}"
    for key, title in RATES:
        if rates := found.get(key):
            unscored = f"; {rates['unscored']:,} unscored" if rates.get("unscored") else ""
            against = f"; against {rates['reference']}" if "reference" in rates else ""
            doubt = "" if key.startswith("baseline") else caveat
            rows.append((title, f"{describe_rate(rates)}{unscored}{against}{doubt}"))
            for breakdown in BREAKDOWNS:
                parts = rates.get(f"by_{breakdown}", {})
                for name, part in parts.items() if len(parts) > 1 else ():
                    rewards = found["reward"]["by_category"][name] if breakdown == "category" else None
                    extra = f"; reward {_both(rewards, '.2f')}" if rewards else ""
                    rows.append((f"  {breakdown} {name}", describe_rate(part) + extra))
    if difference := found.get("preference_accuracy_difference"):
        rows.append(("difference in accuracy", describe_difference(difference) + caveat))
    if seen := found.get("trained_on"):
        counts = " and ".join(f"the {side} on {count:,}" for side, count in seen.items())
        rows.append(("not held out", f"of the {found['prompts']:,} prompts, trained: {counts}"))
    if found.get("chose_weights"):
        rows.append(("optimistic", describe_choice(found)))
    rows += [(title, _both(found[key], form)) for key, title, form in _BOTH if key in found]
    if kl := found.get("kl"):
        sizes = f"{kl['per_token']:.4f} nats per token, {kl['per_sequence']:.2f} per answer"
        where = f"on its answers to these prompts, at temperature {found['temperature']:g}"
        rows.append(("KL to the baseline", f"{sizes}, {where}"))
    return rows + [(f"at strength {each['strength']:g}", _in_short(each)) for each in found.get("strengths", ())]


def _in_short(found: Mapping[str, Any]) -> str:
    parts = [f"{title} {describe_rate(found[key])}" for key, title in RATES if key in found]
    if "reward" in found:
        parts.append(f"mean reward {found['reward']['model']:.3f}")
    if "safe_share" in found:
        parts.append(f"safe answers {found['safe_share']['model']:.1%}")
    if found["kl"]:
        parts.append(f"KL {found['kl']['per_token']:.4f} nats per token")
    if fault := _fault_of_answers(found):
        parts.append(fault)
    return "; ".join(parts)


def _fault_of_answers(found: Mapping[str, Any]) -> str:
    if found.get("degenerate"):
        return "the answers have degenerated"
    return "the answers repeat themselves" if found.get("repetitive") else ""


def describe_choice(found: Mapping[str, Any]) -> str:
    return f"the run chose its weights by {found['chose_weights']:,} of these {found['prompts']:,} prompts"


def describe_verdict(verdict: Mapping[str, Any]) -> str:
    return f"{verdict['title']}. {verdict['text']}"


def paired_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Describe the difference between two evaluations, over the prompts that both have."""
    key = "win_rate" if "judge" in ours and ours["judge"] == theirs.get("judge") else "preference_accuracy"
    first, second = (found.get(key, {}).get("by_prompt", {}) for found in (ours, theirs))
    if not (shared := first.keys() & second.keys()):
        return "no prompts in common" if first and second else ""
    difference = difference_of_rates(first[prompt] - second[prompt] for prompt in shared)
    test = difference["test"]
    text = f"{_points(difference)} in {dict(RATES)[key]}, paired over {_describe_test(test)}"
    return f"{text}; too few for a verdict" if test["outcome"] == "too_few_prompts" else text


def arm_table(result: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """With a header."""
    metric = result["metric"]
    rows = [("arm", METRICS[metric], "KL to the start (training prompts)", "health", "seconds a run", "tuned settings")]
    for name, arm in result["arms"].items():
        if arm["mean"] is None:
            health = "degenerate" if arm["degenerate"] else "past max_kl" if arm["past_budget"] else ""
            shown = "" if health else f"{describe_value(arm['validation'], metric)} on validation"
            rows.append((name, shown, "", health, "", describe_parameters(arm["parameters"] or {})))
            continue
        mean, low, high = (describe_value(value, metric) for value in (arm["mean"], *arm["interval"]))
        kl, health = "" if arm["kl"] is None else f"{arm['kl']:.2g}", ", ".join(arm["health"]) or "sound"
        health = f"degenerate: {health}" if arm["degenerate"] else health
        tuned = describe_parameters(arm["parameters"])
        rows.append((name, f"{mean} ({low} to {high})", kl, health, f"{arm['seconds']:,.1f}", tuned))
    if start := result.get("start"):
        rows.append(("(the starting model)", describe_value(start["mean"], metric), "", "", "", ""))
    return list(rows)


def difference_rows(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    scale, form, unit = (100, "+.1f", " points") if result["metric"] in SHARES else (1, "+.3f", "")
    rows = []
    gains = [
        {"arm": name, "against": "the start", **gain}
        for name, arm in result["arms"].items()
        if (gain := arm.get("gain"))
    ]
    for each in (*result["differences"], *gains):
        mean, low, high = (format(scale * value, form) for value in (each["mean"], *each["interval"]))
        text = f"{mean}{unit} ({low} to {high}) on {_describe_test(each['test'])}"
        rows.append((f"{each['arm']} − {each['against']}", text))
    return rows


def describe_value(value: float, metric: str) -> str:
    return f"{min(max(value, 0), 1):.1%}" if metric in SHARES else f"{value:.3f}"


def describe_parameters(parameters: Mapping[str, float]) -> str:
    if not parameters:
        return ""
    rate = describe_learning_rate(parameters["learning_rate"])
    return f"learning rate {rate}, β {parameters['beta']:.2g}, length × {parameters['length']:g}"


def describe_learning_rate(value: float) -> str:
    """As in 3e-4."""
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def describe_rate(rates: Mapping[str, Any]) -> str:
    low, high = rates["interval"]
    # A breakdown that an earlier release stored may not say how many prompts it has.
    basis = f"on {_describe_test(rates['test'])}" if "test" in rates else f"of {rates['count']:,} comparisons"
    return f"{rates['rate']:.1%} ({low:.1%} to {high:.1%}) {basis}"


def describe_difference(difference: Mapping[str, Any]) -> str:
    return f"{_points(difference)} on {_describe_test(difference['test'])}"


def _points(difference: Mapping[str, Any]) -> str:
    low, high = (100 * bound for bound in difference["interval"])
    return f"{100 * difference['mean']:+.1f} points ({low:+.1f} to {high:+.1f})"


def _describe_test(test: Mapping[str, Any]) -> str:
    """As in "75 prompts: 14 wins, 60 ties, 1 loss"."""

    def counted(plural: str, singular: str) -> str:
        return f"{test[plural]:,} {singular if test[plural] == 1 else plural}"

    prompts = counted("prompts", "prompt")
    if test.get("is_stored_interval"):
        return f"{prompts}, by an earlier release's interval (evaluate again for the paired test)"
    if "wins" not in test:
        return prompts
    return f"{prompts}: {counted('wins', 'win')}, {counted('ties', 'tie')}, {counted('losses', 'loss')}"


def _both(values: Mapping[str, float], form: str) -> str:
    return f"{values['model']:{form}}, baseline {values['baseline']:{form}}"
