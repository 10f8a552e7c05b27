"""The short tables of `docs/evidence.md`, each from the results of several tasks."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from benchmarks.study import verifiable, whole
from benchmarks.study.cells import PARTS, against_control, markdown, share_of_gain, span, unit_of
from curri_plugins.base import files

Summaries = Mapping[str, files.Record]

_NAMES = {
    "exact": "solvable",
    "noisy": "solvable, noisy",
    "sentiment": "sentiment",
    "truthfulqa": "TruthfulQA",
    "flipped": "TruthfulQA, flipped",
    "cloze": "cloze",
    "verifiable": "sorting",
    "sums": "sums",
    "curriculum_sorting": "sorting",
    "spell_backward": "spelling backward",
    "count_bits": "counting bits",
}
# The tasks on which the curriculum was measured with the rules of release 0.3.0.
_EARLIER_RULES = ("verifiable", "sums")


def _label(task: str) -> str:
    return f"{_NAMES[task]}: {unit_of(task).name}"


def _whole(found: Summaries) -> dict[str, files.Record]:
    return {task: summary for task in _NAMES if (summary := found[whole.NAME]["tasks"].get(task))}


def quality(found: Summaries) -> str:
    rows = []
    for task, summary in _whole(found).items():
        unit, arms = unit_of(task), summary["arms"]
        means = [summary["start"], *(arm["mean"] for arm in arms.values())]
        rows.append([_label(task), *map(unit.value, means), unit.difference(arms[whole.NAME]["against_tuned"])])
    return markdown(["task", "initial model", "TRL's defaults", "tuned TRL", "`curri train`", "against tuned"], rows)


def cost(found: Summaries) -> str:
    rows = []
    for task, summary in _whole(found).items():
        arms, trials = summary["arms"], summary["trials"]
        calls, seconds = ({name: arm[key] for name, arm in arms.items()} for key in ("responses", "seconds"))
        seconds["tuned"] = sum(trial["seconds"] for trial in trials)
        if task == "verifiable":  # Stored responses are judged once for all trials.
            calls["tuned"] = sum(trial["responses"] for trial in trials)
        row = [_NAMES[task], " / ".join(f"{arm['kl']:.2f}" for arm in arms.values())]
        row += [" / ".join(f"{value:,.0f}" for value in each.values()) for each in (calls, seconds)]
        rows.append([*row, f"1/{seconds['tuned'] / seconds[whole.NAME]:.0f}"])
    return markdown(
        ["defaults / tuned / ours", "KL per token", "judge calls", "seconds", "our share of the time"], rows
    )


def groups(found: Summaries) -> str:
    rows = []
    for task in ("exact", "noisy", "truthfulqa", "flipped", "cloze"):
        unit, arms = unit_of(task), found[task]["arms"]
        ours = arms.get("groups") or arms["groups_hard"]
        means = (arm["mean"] for arm in (arms["stock_best_worst"], arms[ours["control"]], ours))
        rows.append([_label(task), *map(unit.value, means), unit.difference(against_control(ours))])
    return markdown(["task", "best against worst", "all pairs", "groups", "against all pairs"], rows)


def following(found: Summaries) -> str:
    rows, arms = [], ("{}+curriculum", "{}+curriculum at 67%", "{}+curriculum at 50%", "{}+dynamic")
    for task in ("curriculum_sorting", "spell_backward", "count_bits", "verifiable", "sums"):
        for trainer in sorted(found[task]["arms"].keys() & {"dpo", "grpo"}):
            cells = _differences(found, task, [arm.format(trainer) for arm in arms])
            shuffled = unit_of(task).value(found[task]["arms"][trainer]["mean"])
            rows.append(
                [f"{_NAMES[task]}, {trainer.upper()}{' †' if task in _EARLIER_RULES else ''}", shuffled, *cells]
            )
    header = ["pass rate, %", "shuffled", "curriculum", "on 67% of the samples", "on 50%", "dropping tied groups"]
    return markdown(header, rows)


def online(found: Summaries) -> str:
    rows = []
    tasks = {
        "budget_sorting": "sorting",
        "budget_sums": "sums",
        "dense_exact": "solvable",
        "dense_sentiment": "sentiment",
    }
    for task, label in tasks.items():
        unit = unit_of(task)
        (control_name, control), (_, ours) = found[task]["arms"].items()
        row = [f"{label}: {unit.name}", unit.value(found[task]["start"]), control_name]
        row += [unit.value(control["mean"]), unit.value(ours["mean"]), unit.difference(ours["against_first"])]
        rows.append([*row, f"{control['responses']:,.0f} / {ours['responses']:,.0f}"])
    header = ["task", "initial model", "baseline", "its result", "`curri train`", "difference"]
    return markdown([*header, "judge calls, baseline / ours"], rows)


def pretrained(found: Summaries) -> str:
    unit = unit_of("pretrained")
    rows = [
        [name, unit.value(arm["mean"]), unit.difference(arm["against_start"]), unit.difference(arm["against_tuned"])]
        for name, arm in found["pretrained"]["arms"].items()
    ]
    return markdown(["run", unit.name, "against the initial model", "against the better GRPO run"], rows)


def ordering(found: Summaries) -> str:
    arms = "pairs+curriculum", "groups+curriculum"
    rows = [[_label(task), *_differences(found, f"order_{task}", arms)] for task in ("exact", "noisy", "truthfulqa")]
    return markdown(["against shuffling", "pairs", "groups"], rows)


def targets(found: Summaries) -> str:
    rows = []
    for task in ("exact", "noisy", "sentiment", "truthfulqa", "sums"):
        summary = found.get(f"target_{task}") or found[task]
        tuned, *_ = summary["arms"].values()
        steered = {name.removeprefix("target_"): arm for name, arm in summary["arms"].items() if arm is not tuned}
        auto = steered.pop("auto")
        near = min(steered, key=lambda target: abs(float(target) - fmean(tuned["kl_by_seed"])))
        row = [_label(task), span(tuned["kl_by_seed"]), near]
        for arm in (steered[near], auto):
            row.append(f"{unit_of(task).difference(against_control(arm))} ({share_of_gain(summary, arm)}%)")
        rows.append(row)
    return markdown(["task", "tuned run's KL", "target", "against tuned (of its gain)", "with `auto`"], rows)


def grpo_targets(found: Summaries) -> str:
    rows = []
    for task in (
        "target_sorting_200",
        "target_verifiable",
        "target_sorting_800",
        "target_sorting_3200",
    ):
        summary, unit = found[task], unit_of(task)
        tuned, auto = (summary["arms"][name] for name in ("grpo", "target_auto"))
        row = [verifiable.TASKS[task].title.partition(":")[0], unit.value(summary["start"])]
        row += [unit.value(tuned["mean"]), unit.value(auto["mean"]), unit.difference(against_control(auto))]
        rows.append([*row, f"{share_of_gain(summary, auto)}%", span(auto["kl_by_seed"])])
    return markdown(
        ["pass rate, %", "initial model", "tuned", "`auto`", "against tuned", "of its gain", "KL of `auto`"], rows
    )


def grid(found: Summaries) -> str:
    conditions = {
        "solvable, 1 epoch": ("curriculum_solvable", "1_epoch"),
        "solvable, 3 epochs": ("curriculum_solvable", "3_epochs"),
        "sentiment, 1 epoch": ("curriculum_sentiment", "1_epoch"),
    }
    return _of_a_paper(found, conditions, ("best_worst", "grid", "grid+kl", "reversed+kl"), ("reward",))


def samplers(found: Summaries) -> str:
    conditions = {
        f"{task}, {condition.replace('_', ' with ')}": (f"mix_p_{task}", condition)
        for task in ("solvable", "sentiment")
        for condition in ("saturated", "noisy_replay")
    }
    return _of_a_paper(found, conditions, ("mix_p", "weak_mix_p", "both_papers"), ("reward", "cold_reward"))


def _of_a_paper(
    found: Summaries, conditions: Mapping[str, tuple[str, str]], arms: Sequence[str], parts: Sequence[str]
) -> str:
    rows = []
    for label, (task, condition) in conditions.items():
        names = [f"{condition}.{arm}" for arm in arms]
        rows.append([label, unit_of(task).name, *_differences(found, task, names)])
        rows += [["", PARTS[part].name, *_differences(found, task, names, part)] for part in (*parts, "kl")]
    return markdown(["", "difference in", *(f"`{arm}`" for arm in arms)], rows)


def _differences(found: Summaries, task: str, names: Sequence[str], part: str | None = None) -> list[str]:
    """Of each arm from its control, in the task's metric or a part of it. An arm that was not run has none."""
    arms = (found[task]["arms"].get(name) for name in names)
    if part:
        return [PARTS[part].difference(arm and arm["parts_against"][part]) for arm in arms]
    return [unit_of(task).difference(arm and against_control(arm)) for arm in arms]


TABLES: dict[str, Callable[[Summaries], str]] = {
    table.__name__: table
    for table in (quality, cost, online, pretrained, groups, following, ordering, targets, grpo_targets, grid, samplers)
}
