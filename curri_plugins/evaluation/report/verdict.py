"""Gives the verdict on a model in a few sentences, from its held-out results and its run's health checks."""

from dataclasses import asdict, dataclass, replace

from curri_plugins.base import files
from curri_plugins.base.errors import MODEL_UNCHANGED
from curri_plugins.base.intervals import MIN_PROMPTS, wilson_interval
from curri_plugins.base.reward_text import OPTIMISTIC
from curri_plugins.evaluation.report.figures import (
    describe_choice,
    describe_difference,
    describe_rate,
    describe_reward_change,
)
from curri_plugins.evaluation.report.runs import RunFiles
from curri_plugins.evaluation.statistics import is_repetitive
from curri_plugins.health import DEGENERATE, is_degenerate

_INITIAL_WEIGHTS = "The initial weights were kept"
_NO_GAIN = "training showed no gain on the held-out prompts"
_ONLY_RANKING = "This shows how the model ranks the given responses. To judge its own answers, pass --judge."
_ADVICE_ON_FEW_PROMPTS = f"A verdict needs {MIN_PROMPTS} prompts or more: evaluate on more data, or raise --test_size."

# The level and the title of each outcome.
_OUTCOMES = {
    "better": ("good", "Better than its baseline"),
    "worse": ("bad", "Worse than its baseline"),
    "no_difference": ("unsure", "No detectable difference from its baseline"),
    "longer": ("unsure", "Wins with longer answers, but not detectably at equal lengths"),
    "too_few_prompts": ("unsure", "Too few prompts for a verdict"),
    "trained_on": ("unsure", "No verdict, because some prompts are in the training data"),
    "not_evaluated": ("unsure", "No verdict yet"),
    "not_learning": ("bad", "The model is not learning"),
    "degenerate": ("bad", "The model has degenerated"),
    "unchanged": ("bad", MODEL_UNCHANGED),
    "initial_weights": ("bad", _INITIAL_WEIGHTS),
}

# What each caveat adds to the title of a model that is better.
_CAVEATS = {
    "chose_weights": "these prompts chose its weights",
    "repetitive": "its answers repeat themselves",
    "truncated": "more of its answers are cut off",
    "health_warnings": "its run raised health warnings",
}


@dataclass(frozen=True)
class Verdict:
    """The conclusion about a model, which `--gate` checks."""

    outcome: str
    """A key of `_OUTCOMES`."""
    text: str
    caveats: tuple[str, ...] = ()
    """Keys of `_CAVEATS`: reasons not to release a model even if it is better."""

    @property
    def passed(self) -> bool:
        return self.outcome == "better" and not self.caveats

    @property
    def level(self) -> str:
        """The severity of the verdict: `good`, `unsure` or `bad`."""
        return "unsure" if self._is_in_doubt else _OUTCOMES[self.outcome][0]

    @property
    def title(self) -> str:
        title = _OUTCOMES[self.outcome][1]
        if not self._is_in_doubt:
            return title
        return f"{title}, but {' and '.join(_CAVEATS[caveat] for caveat in self.caveats)}"

    @property
    def _is_in_doubt(self) -> bool:
        return self.outcome == "better" and bool(self.caveats)

    def record(self) -> files.Record:
        """Return the verdict as it appears in JSON."""
        return {"passed": self.passed, "title": self.title} | asdict(self) | {"caveats": list(self.caveats)}


def judge_run(run: RunFiles) -> Verdict:
    """Judge a run's kept model by its latest evaluation, or else by its held-out reward before and after training."""
    if run.reward_change and not run.latest_evaluation and _judge_training(run) is None:
        return _judge_reward_change(run)
    return judge_evaluation(run.latest_evaluation, run)


def judge_evaluation(evaluation: files.Record, run: RunFiles | None) -> Verdict:
    """Judge a model by an evaluation, which may be empty, and by the run that made it, if that is known."""
    verdict = _judge_training(run) if run else None
    if verdict is None:
        verdict = _judge_results(evaluation, run)
    sentences = [verdict.text]
    caveats = []
    if evaluation.get("chose_weights"):
        caveats.append("chose_weights")
        sentences.append(f"The figures are optimistic: {describe_choice(evaluation)}.")
    if evaluation.get("repetitive"):
        caveats.append("repetitive")
        shares = evaluation["repetition"]
        sentences.append(
            f"On average, {shares['model']:.0%} of a held-out answer repeats itself (the baseline: "
            f"{shares['baseline']:.0%})."
        )
    if _truncates_more(evaluation):
        caveats.append("truncated")
        shares = evaluation["truncated_share"]
        sentences.append(
            f"{shares['model']:.0%} of its answers reach the length limit (the baseline: {shares['baseline']:.0%}). "
            "Read them, and raise --max_new_tokens if they are only longer."
        )
    if run and warnings_of(run):
        caveats.append("health_warnings")
    return replace(verdict, text=" ".join(sentences), caveats=tuple(caveats))


def _truncates_more(evaluation: files.Record) -> bool:
    """Return whether detectably more of the model's answers than of the baseline's reach the length limit."""
    shares = evaluation.get("truncated_share")
    if not shares:
        return False
    model, baseline = (wilson_interval(shares[side], evaluation["prompts"]) for side in ("model", "baseline"))
    return model[0] > baseline[1]


def warnings_of(run: RunFiles) -> list[files.Record]:
    return [event for event in run.events if "message" in event]


def describe_health(run: RunFiles) -> str:
    """Describe how far the kept model has moved and what its samples look like, and name every warning of the run."""
    if run.kept_initial_weights:
        state = f"{_INITIAL_WEIGHTS}, because {_NO_GAIN}."
    elif is_degenerate(run.latest_check):
        state = _describe_degeneration(run)
    else:
        state = _why_unchanged(run) or f"{_describe_kl(run)} {_describe_samples(run)}"
    return state + _name_warnings(run)


def _judge_training(run: RunFiles) -> Verdict | None:
    """Return a verdict if the run itself failed, since that overrides any held-out result. Otherwise return None."""
    if run.kept_initial_weights:
        return Verdict("initial_weights", f"{_NO_GAIN.capitalize()}.{_name_warnings(run)}")
    if is_degenerate(run.latest_check):
        return Verdict("degenerate", describe_health(run))
    if _why_unchanged(run):
        return Verdict("unchanged", describe_health(run).removeprefix(f"{MODEL_UNCHANGED}. "))
    return None


def _judge_results(evaluation: files.Record, run: RunFiles | None) -> Verdict:
    if evaluation.get("degenerate"):
        text = "Its held-out answers repeat themselves, or each other."
        return Verdict("degenerate", text + (_name_warnings(run) if run else ""))
    if "win_rate" in evaluation:
        outcome, text = _by_win_rate(evaluation)
    elif difference := evaluation.get("preference_accuracy_difference"):
        outcome = difference["test"]["outcome"]
        text = f"Held-out preference accuracy, minus the baseline's: {describe_difference(difference)}. {_ONLY_RANKING}"
    elif accuracy := evaluation.get("preference_accuracy"):
        outcome = accuracy["test"]["outcome"]
        text = f"Held-out preference accuracy: {describe_rate(accuracy)}. {_ONLY_RANKING}"
    else:
        return _judge_without_results(run)
    if outcome == "too_few_prompts":
        text += f" {_ADVICE_ON_FEW_PROMPTS}"
    if evaluation.get("trained_on", {}).get("model"):
        outcome = "trained_on"
    return Verdict(outcome, f"{text} {describe_health(run)}" if run else text)


def _judge_reward_change(run: RunFiles) -> Verdict:
    result = run.held_out_reward
    outcome = run.reward_change["test"]["outcome"]
    sentences = [f"Held-out {describe_reward_change(run.reward_change)}."]
    if outcome == "too_few_prompts":
        sentences.append(_ADVICE_ON_FEW_PROMPTS)
    if result["trained_on"]:
        outcome = "trained_on"
    sentences.append(describe_health(run))
    if result["chose_weights"]:
        sentences.append(f"The figures are {OPTIMISTIC}.")
    applies = {
        "chose_weights": result["chose_weights"],
        "repetitive": is_repetitive(run.latest_check.get("repetition", 0)),
        "health_warnings": warnings_of(run),
    }
    return Verdict(outcome, " ".join(sentences), tuple(caveat for caveat, is_true in applies.items() if is_true))


def _by_win_rate(evaluation: files.Record) -> tuple[str, str]:
    """Return the outcome of the win rate, and its description.

    Judges favour long answers, so a model with longer answers must also win at equal lengths.
    """
    outcome = evaluation["win_rate"]["test"]["outcome"]
    sampling = f" at temperature {evaluation['temperature']:g}" if "temperature" in evaluation else ""
    text = f"Held-out win rate{sampling}: {describe_rate(evaluation['win_rate'])}."
    controlled = evaluation.get("length_controlled_win_rate")
    if outcome == "better" and controlled and evaluation["length"]["model"] > evaluation["length"]["baseline"]:
        text += f" Its answers are longer. Length-controlled win rate: {describe_rate(controlled)}."
        outcome = "better" if controlled["test"]["outcome"] == "better" else "longer"
    return outcome, text


def _judge_without_results(run: RunFiles | None) -> Verdict:
    advice = (
        "For a verdict, run curri evaluate on new prompts. Pass preference data, or a --judge such as a reward model "
        "or exact_match."
    )
    if run is None:
        return Verdict("not_evaluated", advice)
    text = f"{describe_health(run)} {advice}"
    if accuracy := run.validation("rewards/accuracies", ".1%"):
        text = f"Accuracy on the trainer's evaluation set is {accuracy}. {text}"
    is_not_learning = any(event["check"] == "not_learning" for event in run.of_kind("health"))
    return Verdict("not_learning" if is_not_learning else "not_evaluated", text)


def _describe_degeneration(run: RunFiles) -> str:
    health = run.latest_check
    troubles = [name for name in health["troubles"] if name in DEGENERATE] or health["troubles"]
    first_step = min((event["step"] for event in run.of_kind("health") if event["check"] in troubles), default=0)
    return (
        f"At step {health['step']:,} it fails the health check {' and '.join(troubles)}. "
        f"The first sign was at step {first_step:,}."
    )


def _describe_kl(run: RunFiles) -> str:
    if run.kept_kl is None:
        return "How far the model moved was not measured."
    budget = ", which is past its KL budget" if "runaway_kl" in run.latest_check.get("troubles", ()) else ""
    return (
        f"The model moved {run.kept_kl:.2g} nats per token from the initial model (KL on its samples for training "
        f"prompts, at temperature 1){budget}."
    )


def _describe_samples(run: RunFiles) -> str:
    health = run.latest_check
    if not health.get("step"):
        return "No health check has looked at its samples."
    if not is_repetitive(health["repetition"]):
        return f"The health check at step {health['step']:,} found no repetition and no drift in length."
    first = run.health[0]
    at_start = f" ({first['repetition']:.0%} at the start)" if first["step"] == 0 else ""
    return f"At step {health['step']:,}, {health['repetition']:.0%} of a sample repeats itself{at_start}."


def _name_warnings(run: RunFiles) -> str:
    """Return a sentence to append, with each kind of warning and its first step. It is empty if there was none."""
    first_steps: dict[str, int] = {}
    for event in warnings_of(run):
        first_steps.setdefault(event.get("check") or event["event"], event["step"])
    named = ", ".join(f"{name} at step {step:,}" for name, step in first_steps.items())
    return f" Health warnings: {named}." if named else ""


def _why_unchanged(run: RunFiles) -> str | None:
    messages = (event["message"] for event in warnings_of(run) if event["step"] == run.step)
    return next((message for message in messages if message.startswith(MODEL_UNCHANGED)), None)
