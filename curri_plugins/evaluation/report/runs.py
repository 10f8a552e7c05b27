"""Reads what a run has left in its folder: its settings, logs and evaluations."""

import itertools
import json
import pickletools
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from curri_plugins import migrations
from curri_plugins.base import errors, files, identity
from curri_plugins.base.errors import CurriError
from curri_plugins.base.intervals import decide
from curri_plugins.evaluation.report.figures import BREAKDOWNS, RATES, describe_learning_rate
from curri_plugins.evaluation.statistics import EVEN, difference_of_rates, is_repetitive, rate_of_prompts
from curri_plugins.sampling.groups import SIDES, Group

_PAIRS_SHOWN = 4


@dataclass(frozen=True)
class RunFiles:
    name: str
    settings: files.Record
    traversals: list[files.Record]
    events: list[files.Record]
    logs: list[files.Record]
    pairs: list[files.Record]
    evaluations: dict[str, files.Record]
    """By name, the earliest step's first."""
    health: list[files.Record]

    @classmethod
    def empty(cls, name: str) -> Self:
        return cls(name, {"max_steps": 0}, [], [], [], [], {}, [])

    def until(self, step: int | None) -> Self:
        """As it stood at a checkpoint, with that checkpoint's evaluations alone. None is the end."""
        if step is None:
            return self
        cut: Any = {name: [r for r in vars(self)[name] if r["step"] <= step] for name in ("events", "logs", "health")}
        cut["events"] = [event for event in cut["events"] if event["event"] != "best_model"]
        evaluations = {name: found for name, found in self.evaluations.items() if found.get("step") == step}
        return replace(self, **cut | {"logs": [*cut["logs"], {"step": step}]}, evaluations=evaluations)

    @property
    def stages(self) -> list[files.Record]:
        """Empty if the whole run is one."""
        stages = [stage for plan in self.traversals for stage in plan["stages"]]
        return stages if len(stages) > 1 else []

    @property
    def kept_step(self) -> int:
        """Of the model that the run has ended with, or has now."""
        return [self.step, *(event["step"] for event in self.of_kind("best_model"))][-1]

    @property
    def step_chosen_on_held_out(self) -> int | None:
        """The kept step, if the run chose it by the results on its held-out prompts. 0 is the initial weights."""
        choices = self.of_kind("best_model")
        return choices[-1]["step"] if choices and choices[-1].get("chosen_on") == "held_out" else None

    @property
    def kept_initial_weights(self) -> bool:
        return self.step_chosen_on_held_out == 0

    @property
    def latest_evaluation(self) -> files.Record:
        """Of the kept model."""
        steps = (None, self.kept_step)
        return next((found for found in reversed(self.evaluations.values()) if found.get("step") in steps), {})

    @property
    def evaluations_with_strengths(self) -> list[files.Record]:
        return [found for found in self.evaluations.values() if "strengths" in found]

    @property
    def latest_check(self) -> files.Record:
        """Of health, up to the kept model."""
        kept = self.kept_step
        return next((check for check in reversed(self.health) if check["step"] <= kept), {})

    @property
    def kept_kl(self) -> float | None:
        """The latest KL to the start, up to the kept model."""
        if self.kept_initial_weights:
            return 0.0
        kept = self.kept_step
        return next((kl for step, kl in reversed([*zip(*self.kl_to_start(), strict=True)]) if 0 < step <= kept), None)

    def validation(self, metric: str, form: str) -> str:
        """The trainer's own, of the kept model; or else an earlier one, with its step."""
        kept, logged = self.kept_step, zip(*self.series(f"eval_{metric}"), strict=True)
        step, value = max(((step, value) for step, value in logged if step <= kept), default=(0, None))
        if value is None:
            return ""
        if step != kept:
            return f"{value:{form}} at step {step:,}"
        note = " (optimistic, since these prompts chose the weights)" if step == self.step_chosen_on_held_out else ""
        return f"{value:{form}}{note}"

    def series(self, metric: str) -> tuple[list[int], list[float]]:
        logs = [log for log in self.logs if metric in log and "train_loss" not in log]
        return [log["step"] for log in logs], [log[metric] for log in logs]

    def checked(self, measure: str) -> tuple[list[int], list[float]]:
        """By the health checks."""
        checks = [check for check in self.health if check.get(measure) is not None]
        return [check["step"] for check in checks], [check[measure] for check in checks]

    def kl_to_start(self) -> tuple[list[int], list[float]]:
        """By the health checks, or else by the checks of a moving reference."""
        if (checked := self.checked("kl"))[0]:
            return checked
        steps, values = self.series("curri/kl_to_start")
        return ([0, *steps], [0.0, *values]) if steps else ([], [])

    def of_kind(self, kind: str) -> list[files.Record]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def step(self) -> int:
        return max((record["step"] for record in (*self.logs, *self.events, *self.health)), default=0)


def read_run(model: Path, name: str) -> RunFiles:
    """The run that made the model in an `output_dir` or a checkpoint, or that is at work there.

    One without our callbacks has only the trainer's logs to show.
    """
    output_dir, own = identity.output_dir_of(model), identity.run_folder(model)
    folder = own or output_dir / files.RUN_FOLDER

    def lines(file: str) -> list[files.Record]:
        return files.read_lines(folder / file) if own and (folder / file).exists() else []

    if own:
        plan, logs = files.read_json(folder / "plan.json"), lines("metrics.jsonl")
        plan["traversals"] = lines(files.TRAVERSALS) or plan["traversals"]  # The plan has them all only at the end.
    else:
        saved, state = _trainer_state(output_dir)
        arguments = read_arguments(saved / "training_args.bin")
        plan = {"settings": {"max_steps": state["max_steps"], **arguments}, "traversals": []}
        logs = [*state["log_history"], {"step": state["global_step"]}]
    oldest_first = sorted((folder / files.EVALUATIONS).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    found = {path.stem: read_evaluation(path) for path in oldest_first}
    run_id = own and identity.run_id(own)
    found = {name: each for name, each in found.items() if each.get("run", run_id) == run_id}
    evaluations = dict(sorted(found.items(), key=lambda item: _step_or_last(item[1])))
    pairs = lines("examples.jsonl") or (_sampled_pairs(folder / "rounds") if own else [])
    if own and (folder / files.DROPPED).exists():
        pairs += [{"title": "dropped", **pair} for pair in files.read_lines(folder / files.DROPPED, _PAIRS_SHOWN)]
    settings, events = errors.redacted(plan["settings"]), lines("events.jsonl")
    health = sorted(lines(files.HEALTH), key=lambda check: check["step"])  # Weights that are kept are checked last.
    run = RunFiles(name, settings, plan["traversals"], events, logs, pairs, evaluations, health)
    _mark_earlier_evaluations(run)
    return run


def has_run(model: Path) -> bool:
    names = ("trainer_state.json", "checkpoint-*/trainer_state.json")
    return bool(identity.run_folder(model)) or any(any(identity.output_dir_of(model).glob(name)) for name in names)


def _step_or_last(evaluation: files.Record) -> float:
    step = evaluation.get("step")
    return float("inf") if step is None else step


def _mark_earlier_evaluations(run: RunFiles) -> None:
    """A checkpoint may have been evaluated on the held-out prompts before the run chose it by them."""
    if (chosen := run.step_chosen_on_held_out) is None:
        return
    for evaluation in run.evaluations.values():
        if evaluation.get("step") in (None, chosen) and Path(evaluation.get("data", "")).name == files.HELD_OUT:
            evaluation.setdefault("chose_weights", evaluation["prompts"])


def _trainer_state(output_dir: Path) -> tuple[Path, Any]:
    """The latest, with its folder."""
    paths = [*output_dir.glob("trainer_state.json"), *output_dir.glob("checkpoint-*/trainer_state.json")]
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        try:
            return path.parent, json.loads(path.read_bytes())
        except ValueError:  # It is being written.
            continue
    raise CurriError(
        f"{output_dir} holds no run: it has no {files.RUN_FOLDER}/plan.json and no checkpoint. "
        "Name the trainer's output_dir."
    )


def _sampled_pairs(folder: Path) -> list[files.Record]:
    """A few of the first round, and of the latest. Of a group, its best response and its worst."""
    rounds = sorted(folder.glob("round-*[0-9].jsonl"), key=lambda path: (len(path.name), path.name))
    shown = {f"round {int(path.stem[6:])}": files.read_lines(path, _PAIRS_SHOWN) for path in rounds[:1] + rounds[-1:]}
    if (steps := folder / "steps.jsonl").exists():
        shown["first steps"] = files.read_lines(steps, _PAIRS_SHOWN)
        shown["latest steps"] = files.read_last_lines(steps, _PAIRS_SHOWN)
    return [
        {"title": title, "prompt": group.prompt}
        | {side: response.text for side, response in zip(SIDES, group.extremes, strict=True)}
        | {f"score_{side}": response.reward for side, response in zip(SIDES, group.extremes, strict=True)}
        for title, records in shown.items()
        for group in map(Group.from_record, records)
    ]


_WANTED = ("learning_rate", "beta", "seed")


def read_arguments(path: Path) -> dict[str, float]:
    """Those that can be found."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        values = (
            value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name and code.name != "MEMOIZE"
        )
        found = [(name, value) for name, value in itertools.pairwise(values) if name in _WANTED]
        return {str(name): value for name, value in reversed(found) if isinstance(value, int | float)}
    return {}


def read_evaluation(path: Path) -> files.Record:
    """Read an evaluation. Each of its main figures has a `test`, whichever format the file has."""
    evaluation = migrations.evaluation(path)
    for figures in (evaluation, *evaluation.get("strengths", ())):
        if "repetition" in figures:
            figures.setdefault("repetitive", is_repetitive(figures["repetition"]["model"]))
        for key, _ in RATES:
            if key in figures and "test" not in figures[key]:
                _test_rate(figures[key], evaluation["prompts"])
        difference = figures.get("preference_accuracy_difference")
        if difference and "test" not in difference:
            _test_difference(figures, evaluation["prompts"])
    return evaluation


def _test_rate(rates: files.Record, prompts: int) -> None:
    unscored = rates.get("unscored", 0)
    counts_are_prompts = "wins" in rates and rates["count"] + unscored == prompts
    if counts_are_prompts:
        parts = [part for name in BREAKDOWNS for part in rates.get(f"by_{name}", {}).values()]
        for each in (rates, *parts):
            each.update(rate_of_prompts([1] * each["wins"] + [EVEN] * each["ties"] + [0] * each["losses"]))
    if "by_prompt" in rates:
        rates.update(rate_of_prompts(rates["by_prompt"].values()))
    elif not counts_are_prompts:
        rates["test"] = _stored_test([bound - EVEN for bound in rates["interval"]], min(prompts, rates["count"]))


def _test_difference(figures: files.Record, prompts: int) -> None:
    difference = figures["preference_accuracy_difference"]
    ours = figures["preference_accuracy"].get("by_prompt")
    theirs = figures["baseline_preference_accuracy"].get("by_prompt")
    if ours and theirs:
        difference.update(difference_of_rates(ours[prompt] - theirs[prompt] for prompt in ours))
    else:
        difference["test"] = _stored_test(difference["interval"], prompts)


def _stored_test(interval: list[float], prompts: int) -> files.Record:
    """Without each prompt's result, the stored interval has to decide."""
    return {"outcome": decide(interval, prompts), "prompts": prompts, "is_stored_interval": True}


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
