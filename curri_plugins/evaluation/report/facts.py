"""A run's settings, in words."""

from collections.abc import Mapping
from typing import Any

from curri_plugins.evaluation.report.figures import describe_learning_rate
from curri_plugins.evaluation.report.runs import RunFiles

_NUMBERS = (("KL target", "target_kl"), ("β", "beta"), ("seed", "seed"))


def facts_of(run: RunFiles) -> dict[str, str]:
    settings, total = run.settings, run.settings["max_steps"]
    facts = {"progress": f"step {run.step:,} of {total:,}" + ("" if run.step >= total else ", not finished")}
    facts = facts if total else {}
    if run.kept_initial_weights:
        facts["kept"] = "the initial weights"
    elif run.kept_step != run.step:
        facts["kept"] = f"the best model, of step {run.kept_step:,}"
    facts |= {name: settings.get(name) or "" for name in ("model", "dataset", "trainer")}
    learning_rate = settings.get("learning_rate")
    facts["learning rate"] = describe_learning_rate(learning_rate) if learning_rate else ""
    facts |= {title: f"{settings[name]}" for title, name in _NUMBERS if settings.get(name) is not None}
    if curriculum := settings.get("curriculum"):
        shape = " × ".join(map(str, run.traversals[-1]["grid"] if run.traversals else curriculum["grid"]))
        how = _plugin(curriculum.get("selector") or curriculum["ordering"])
        parts = shape, how, curriculum.get("pacing"), _plugin(curriculum["prompt_scorer"])
        facts["curriculum"] = ", ".join(filter(None, parts))
    if dropped := sum(plan.get("dropped", {}).get("rows", 0) for plan in run.traversals):
        rows = sum(plan["rows"] for plan in run.traversals)
        facts["dropped"] = f"the hardest {dropped:,} of {rows:,} rows, by {run.traversals[-1]['dropped']['by']}"
    if groups := settings.get("groups"):
        replay = f", replay of {groups['replay_size']}" if groups.get("replay_size") else ""
        facts["groups"] = f"{_plugin(groups['loss'])}, up to {groups['size']} responses{replay}"
    if scale := settings.get("reward_scale"):
        facts["reward scale"] = f"{scale:.4g}"
    if policy := settings.get("reference_policy"):
        facts["reference"] = f"{_plugin(policy)}; updates: {len(run.of_kind('reference_update'))}"
    for kind in ("online", "offline"):
        if pairs := settings.get(kind):
            judge = f", judged by {_plugin(pairs['judge'])}" if kind == "online" else ""
            labelled = "" if groups else f", {pairs['labels']} labels"
            facts[f"{kind} sampling"] = f"{_plugin(pairs['sampler'])}{labelled}{judge}"
    if labels := settings.get("labels"):
        facts["labels"] = _plugin(labels)
    return {name: text for name, text in facts.items() if text}


def _plugin(described: Mapping[str, Any]) -> str:
    options = ", ".join(f"{name} {value}" for name, value in described.items() if name != "name" and value is not None)
    return described["name"] + (f" ({options})" if options else "")
