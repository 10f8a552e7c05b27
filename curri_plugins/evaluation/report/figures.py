"""The figures of an evaluation or a comparison as rows of text, for the page and for the terminal."""

from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t

RATES = (
    ("win_rate", "adjusted win rate"),
    ("length_controlled_win_rate", "length-controlled win rate"),
    ("preference_accuracy", "preference accuracy"),
    ("baseline_preference_accuracy", "the baseline's preference accuracy"),
)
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
    caveat = "; but the answers have degenerated" if found.get("degenerate") else ""
    for key, title in RATES:
        if rates := found.get(key):
            unscored = f"; {rates['unscored']:,} unscored" if rates.get("unscored") else ""
            against = f"; against {rates['reference']}" if "reference" in rates else ""
            doubt = "" if key.startswith("baseline") else caveat
            rows.append((title, f"{describe_rate(rates)}{unscored}{against}{doubt}"))
            for breakdown in ("category", "turn", "cell"):
                parts = rates.get(f"by_{breakdown}", {})
                for name, part in parts.items() if len(parts) > 1 else ():
                    rewards = found["reward"]["by_category"][name] if breakdown == "category" else None
                    extra = f"; reward {_both(rewards, '.2f')}" if rewards else ""
                    rows.append((f"  {breakdown} {name}", describe_rate(part) + extra))
    if difference := found.get("preference_accuracy_difference"):
        rows.append(("difference in accuracy", describe_difference(difference)))
    if seen := found.get("trained_on"):
        counts = " and ".join(f"the {side} on {count:,}" for side, count in seen.items())
        rows.append(("not held out", f"of the {found['prompts']:,} prompts, trained: {counts}"))
    rows += [(title, _both(found[key], form)) for key, title, form in _BOTH if key in found]
    if kl := found.get("kl"):
        rows.append(("KL to the baseline", f"{kl['per_token']:.4f} nats a token, {kl['per_sequence']:.2f} an answer"))
    return rows + [(f"at strength {each['strength']:g}", _in_short(each)) for each in found.get("strengths", ())]


def _in_short(found: Mapping[str, Any]) -> str:
    parts = [f"{title} {describe_rate(found[key])}" for key, title in RATES if key in found]
    if "reward" in found:
        parts.append(f"mean reward {found['reward']['model']:.3f}")
    if "safe_share" in found:
        parts.append(f"safe answers {found['safe_share']['model']:.1%}")
    if found["kl"]:
        parts.append(f"KL {found['kl']['per_token']:.4f} nats a token")
    return "; ".join([*parts, "the answers have degenerated"] if found["degenerate"] else parts)


def paired_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Of two evaluations, over the prompts that both have, with its 95% interval."""
    key = "win_rate" if "judge" in ours and ours["judge"] == theirs.get("judge") else "preference_accuracy"
    first, second = (found.get(key, {}).get("by_prompt", {}) for found in (ours, theirs))
    if len(gaps := [100 * (first[prompt] - second[prompt]) for prompt in first.keys() & second.keys()]) < 2:
        return "no prompts in common" if first and second else ""
    mean, half = fmean(gaps), t.ppf(0.975, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5
    interval = f"{mean - half:+.0f} to {mean + half:+.0f}"
    return f"{mean:+.1f} points ({interval}) in {dict(RATES)[key]}, paired over {len(gaps):,} prompts"


def arm_table(result: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """With a header."""
    metric = result["metric"]
    rows = [("arm", METRICS[metric], "KL to the start", "health", "seconds a run", "tuned settings")]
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
        rows.append((f"{each['arm']} − {each['against']}", f"{mean}{unit} ({low} to {high})"))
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
    return f"{rates['rate']:.1%} ({low:.0%} to {high:.0%}) of {rates['count']:,}"


def describe_difference(difference: Mapping[str, Any]) -> str:
    low, high = (100 * bound for bound in difference["interval"])
    return f"{100 * difference['mean']:+.1f} points ({low:+.0f} to {high:+.0f})"


def _both(values: Mapping[str, float], form: str) -> str:
    return f"{values['model']:{form}}, baseline {values['baseline']:{form}}"
