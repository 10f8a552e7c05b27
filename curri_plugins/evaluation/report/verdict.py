"""Did the run work? What its health checks and its held-out figures say, in a sentence or two."""

from dataclasses import dataclass

from curri_plugins.base import files
from curri_plugins.base.errors import UNCHANGED
from curri_plugins.evaluation.report.figures import describe_difference, describe_rate
from curri_plugins.evaluation.report.runs import RunFiles
from curri_plugins.training.health.checks import DEGENERATE, is_degenerate

_FIGURES = {
    "length_controlled_win_rate": "length-controlled win rate",
    "win_rate": "win rate",
    "preference_accuracy": "preference accuracy",
}


@dataclass(frozen=True)
class Verdict:
    level: str
    """`good`, `unsure` or `bad`."""
    title: str
    text: str


def judge_run(run: RunFiles) -> Verdict:
    evaluation, health = run.latest_evaluation, run.latest_check
    if is_degenerate(health):
        return Verdict("bad", "The model has degenerated", describe_health(run))
    if evaluation.get("degenerate"):
        return Verdict("bad", "The model has degenerated", "Its held-out answers repeat themselves, or each other.")
    state = describe_health(run)
    if why := _why_unchanged(run):
        return Verdict("bad", UNCHANGED, why.removeprefix(f"{UNCHANGED}. "))
    if not (found := _held_out(evaluation)):
        is_idle = any(event["check"] == "not_learning" for event in run.of_kind("health"))
        title = "The model is not learning" if is_idle else "Not evaluated yet"
        if accuracy := run.validation("rewards/accuracies", ".1%"):
            state = f"Accuracy on the trainer's evaluation set is {accuracy}. {state}"
        return Verdict(
            "bad" if is_idle else "unsure",
            title,
            f"{state} For a verdict, run curri evaluate on prompts that it has not seen.",
        )
    text, (low, high), level_at = found
    if evaluation.get("trained_on", {}).get("model"):
        return Verdict("unsure", "Evaluated on prompts that it was trained on", f"{text} {state}")
    if low > level_at:
        return Verdict("unsure" if warnings_of(run) else "good", "Better than its baseline", f"{text} {state}")
    if high < level_at:
        return Verdict("bad", "Worse than its baseline", f"{text} {state}")
    return Verdict("unsure", "No detectable difference from its baseline", f"{text} {state}")


def warnings_of(run: RunFiles) -> list[files.Record]:
    return [event for event in run.events if "message" in event]


def _held_out(evaluation: files.Record) -> tuple[str, list[float], float] | None:
    """The figure that decides: in words, its interval, and its value between equals."""
    key = next((key for key in _FIGURES if key in evaluation), None)
    if key == "preference_accuracy" and (difference := evaluation.get("preference_accuracy_difference")):
        text = f"Held-out preference accuracy is {describe_difference(difference)} against the baseline's."
        return text, difference["interval"], 0
    if key is None:
        return None
    return (f"Held-out {_FIGURES[key]}: {describe_rate(evaluation[key])}.", evaluation[key]["interval"], 0.5)


def describe_health(run: RunFiles) -> str:
    """How far the kept model has moved, and what its samples look like."""
    health, kl = run.latest_check, run.kept_kl
    if is_degenerate(health):
        troubles = [name for name in health["troubles"] if name in DEGENERATE] or health["troubles"]
        since = min((event["step"] for event in run.of_kind("health") if event["check"] in troubles), default=0)
        return (
            f"At step {health['step']:,} it fails the health check {' and '.join(troubles)}. "
            f"The first sign was at step {since:,}."
        )
    if why := _why_unchanged(run):
        return why
    moved = "How far it moved was not measured." if kl is None else f"It moved {kl:.2g} nats per token from the start."
    if "runaway_kl" in health.get("troubles", ()):
        moved = f"{moved[:-1]}, which is past its KL budget."
    if not health.get("step"):
        return f"{moved} No health check has looked at its samples."
    return f"{moved} Its samples neither loop nor drift in length at step {health['step']:,}."


def _why_unchanged(run: RunFiles) -> str | None:
    messages = (event["message"] for event in warnings_of(run) if event["step"] == run.step)
    return next((message for message in messages if message.startswith(UNCHANGED)), None)
