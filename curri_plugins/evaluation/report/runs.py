"""Reads a run's settings, logs and evaluations from its folder, and summarizes its settings as text."""

import itertools
import json
import pickletools
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from curri_plugins import migrations
from curri_plugins.base import files, identity, redaction
from curri_plugins.base.errors import CurriError
from curri_plugins.base.intervals import decide
from curri_plugins.base.reward_text import OPTIMISTIC
from curri_plugins.evaluation.report.figures import BREAKDOWNS, RATES, describe_learning_rate
from curri_plugins.evaluation.statistics import EVEN, difference_of_rates, is_repetitive, rate_of_prompts
from curri_plugins.sampling.groups import SIDES, Group

# Number of example pairs that the report shows from each source.
_PAIRS_SHOWN = 4

# The training arguments that are read for a run without our callbacks.
_TRAINING_ARGUMENTS = ("learning_rate", "beta", "seed")

# The metrics of a single reward function in training, and of the total reward in an evaluation.
_REWARD_FUNCTION = re.compile(r"(?:curri/)?rewards/(.+)/mean")
_EVALUATION_REWARD = re.compile(r"eval_reward|eval_(?:.+_)?curri/reward")

# The numeric settings that `facts_of` lists, as (title, name).
_NUMERIC_FACTS = (("KL target", "target_kl"), ("β", "beta"), ("seed", "seed"))


@dataclass(frozen=True)
class RunFiles:
    """The contents of a run's folder."""

    name: str
    settings: files.Record
    traversals: list[files.Record]
    events: list[files.Record]
    logs: list[files.Record]
    pairs: list[files.Record]
    evaluations: dict[str, files.Record]
    """The evaluations by name, ordered by training step."""
    health: list[files.Record]
    stored_reward: files.Record = field(default_factory=dict)
    """The contents of `held_out_reward.json`. Use `held_out_reward`, which checks that they are of the kept model."""

    @classmethod
    def empty(cls, name: str) -> Self:
        return cls(name, {"max_steps": 0}, [], [], [], [], {}, [])

    def until(self, step: int | None) -> Self:
        """Return the run as it was at a checkpoint, with only that checkpoint's evaluations. None means the end."""
        if step is None:
            return self
        return replace(
            self,
            events=[event for event in self.events if event["step"] <= step and event["event"] != "best_model"],
            logs=[*(log for log in self.logs if log["step"] <= step), {"step": step}],
            health=[check for check in self.health if check["step"] <= step],
            evaluations={name: each for name, each in self.evaluations.items() if each.get("step") == step},
        )

    @property
    def stages(self) -> list[files.Record]:
        """The curriculum's stages. Empty if the whole run is a single stage."""
        stages = [stage for plan in self.traversals for stage in plan["stages"]]
        return stages if len(stages) > 1 else []

    @property
    def kept_step(self) -> int:
        """The step of the model that the run ended with or, if it is still training, has now."""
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
        """The latest evaluation of the kept model. Empty if there is none."""
        steps = (None, self.kept_step)
        return next(
            (evaluation for evaluation in reversed(self.evaluations.values()) if evaluation.get("step") in steps), {}
        )

    @property
    def held_out_reward(self) -> files.Record:
        """The kept model's held-out reward before and after training. Empty if the run did not measure it."""
        return self.stored_reward if self.stored_reward.get("step") == self.kept_step else {}

    @property
    def reward_change(self) -> files.Record:
        """The first figure of `held_out_reward`, which gives its verdict. Empty unless it has a paired test."""
        figures = self.held_out_reward.get("figures")
        return figures[0] if figures and "test" in figures[0] else {}

    @property
    def reward_functions(self) -> dict[str, str]:
        """The metric of each reward function of GRPO or RLOO, or of each part of a weighted judge, by its name."""
        metrics = dict.fromkeys(metric for log in self.logs for metric in log)
        return {found[1]: found[0] for found in map(_REWARD_FUNCTION.fullmatch, metrics) if found}

    @property
    def evaluations_with_strengths(self) -> list[files.Record]:
        return [evaluation for evaluation in self.evaluations.values() if "strengths" in evaluation]

    @property
    def latest_check(self) -> files.Record:
        """The latest health check up to the kept step. Empty if there is none."""
        kept = self.kept_step
        return next((check for check in reversed(self.health) if check["step"] <= kept), {})

    @property
    def kept_kl(self) -> float | None:
        """The latest KL to the initial model, up to the kept step."""
        if self.kept_initial_weights:
            return 0.0
        kept = self.kept_step
        measured = list(zip(*self.kl_to_start(), strict=True))
        return next((kl for step, kl in reversed(measured) if 0 < step <= kept), None)

    def validation(self, metric: str, form: str) -> str:
        """Format the trainer's `eval_<metric>` for the kept model, or else the latest earlier value with its step."""
        kept = self.kept_step
        logged = zip(*self.series(f"eval_{metric}"), strict=True)
        step, value = max(((step, value) for step, value in logged if step <= kept), default=(0, None))
        if value is None:
            return ""
        if step != kept:
            return f"{value:{form}} at step {step:,}"
        note = f" ({OPTIMISTIC})" if step == self.step_chosen_on_held_out else ""
        return f"{value:{form}}{note}"

    def series(self, metric: str) -> tuple[list[int], list[float]]:
        """Return the steps and the values of a logged metric, without the trainer's final summary."""
        logs = [log for log in self.logs if log.get(metric) is not None and "train_loss" not in log]
        return [log["step"] for log in logs], [log[metric] for log in logs]

    def evaluation_rewards(self) -> tuple[list[int], list[float]]:
        """Return the steps and the mean rewards of the trainer's evaluations, on the first of its datasets."""
        metric = next((name for log in self.logs for name in log if _EVALUATION_REWARD.fullmatch(name)), "")
        by_step: dict[int, float] = {}
        for step, reward in zip(*self.series(metric), strict=True):
            by_step.setdefault(step, reward)  # GRPO logs the rewards of all datasets under one name.
        return list(by_step), list(by_step.values())

    def tied_share(self) -> tuple[list[int], list[float]]:
        """Return the steps and the share of prompts whose rewards all tied. Without our callbacks, it is TRL's."""
        steps, shares = self.series("curri/tied_share")
        return (steps, shares) if steps else self.series("frac_reward_zero_std")

    def checked(self, measure: str) -> tuple[list[int], list[float]]:
        """Return the steps and the values of a measure of the health checks."""
        checks = [check for check in self.health if check.get(measure) is not None]
        return [check["step"] for check in checks], [check[measure] for check in checks]

    def kl_to_start(self) -> tuple[list[int], list[float]]:
        """Return the steps and the KL to the initial model.

        The values come from the health checks, or else from the KL checks of a moving reference model.
        """
        steps, values = self.checked("kl")
        if steps:
            return steps, values
        steps, values = self.series("curri/kl_to_start")
        return ([0, *steps], [0.0, *values]) if steps else ([], [])

    def of_kind(self, kind: str) -> list[files.Record]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def step(self) -> int:
        return max((record["step"] for record in (*self.logs, *self.events, *self.health)), default=0)


def read_run(model: Path, name: str) -> RunFiles:
    """Read the run that made the model in an `output_dir` or a checkpoint. The run may still be training.

    A run without our callbacks has only the trainer's logs.
    """
    output_dir = identity.output_dir_of(model)
    run_folder = identity.run_folder(model)
    folder = run_folder or output_dir / files.RUN_FOLDER

    def lines(file: str) -> list[files.Record]:
        return files.read_lines(folder / file) if run_folder and (folder / file).exists() else []

    if run_folder:
        plan = files.read_json(folder / "plan.json")
        logs = lines("metrics.jsonl")
        # plan.json lists every traversal only after the run has ended.
        plan["traversals"] = lines(files.TRAVERSALS) or plan["traversals"]
    else:
        state_folder, state = _trainer_state(output_dir)
        arguments = _read_training_arguments(state_folder / "training_args.bin")
        plan = {"settings": {"max_steps": state["max_steps"], **arguments}, "traversals": []}
        logs = [*state["log_history"], {"step": state["global_step"]}]

    oldest_first = sorted((folder / files.EVALUATIONS).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    evaluations = {path.stem: read_evaluation(path) for path in oldest_first}
    run_id = identity.run_id(run_folder) if run_folder else None
    evaluations = {stem: each for stem, each in evaluations.items() if each.get("run", run_id) == run_id}
    evaluations = dict(sorted(evaluations.items(), key=lambda item: _step_or_last(item[1])))

    pairs = lines("examples.jsonl")
    if run_folder and not pairs:
        pairs = _sampled_pairs(folder / "rounds")
    if run_folder and (folder / files.DROPPED).exists():
        pairs += [{"title": "dropped", **pair} for pair in files.read_lines(folder / files.DROPPED, _PAIRS_SHOWN)]
    settings = redaction.redacted(plan["settings"])
    events = lines("events.jsonl")
    # The kept weights are checked last, and may be from an earlier step.
    health = sorted(lines(files.HEALTH), key=lambda check: check["step"])
    reward_path = folder / files.HELD_OUT_REWARD
    reward = files.read_json(reward_path) if run_folder and reward_path.exists() else {}
    run = RunFiles(name, settings, plan["traversals"], events, logs, pairs, evaluations, health, reward)
    _mark_earlier_evaluations(run)
    return run


def has_run(model: Path) -> bool:
    names = ("trainer_state.json", "checkpoint-*/trainer_state.json")
    return bool(identity.run_folder(model)) or any(any(identity.output_dir_of(model).glob(name)) for name in names)


def read_evaluation(path: Path) -> files.Record:
    """Read an evaluation file, and add the `test` to each main rate that an older format stored without one."""
    evaluation = migrations.evaluation(path)
    for figures in (evaluation, *evaluation.get("strengths", ())):
        if "repetition" in figures:
            figures.setdefault("repetitive", is_repetitive(figures["repetition"]["model"]))
        for key, _ in RATES:
            if key in figures and "test" not in figures[key]:
                _add_rate_test(figures[key], evaluation["prompts"])
        difference = figures.get("preference_accuracy_difference")
        if difference and "test" not in difference:
            _add_difference_test(figures, evaluation["prompts"])
    return evaluation


def facts_of(run: RunFiles) -> dict[str, str]:
    """Return the run's progress, settings and methods as text, by title. Empty entries are left out."""
    settings = run.settings
    total = settings["max_steps"]
    facts = {}
    if total:
        facts["progress"] = f"step {run.step:,} of {total:,}" + ("" if run.step >= total else ", not finished")
    if run.kept_initial_weights:
        facts["kept"] = "the initial weights"
    elif run.kept_step != run.step:
        facts["kept"] = f"the best model, of step {run.kept_step:,}"
    facts |= {name: settings.get(name) or "" for name in ("model", "dataset", "trainer")}
    learning_rate = settings.get("learning_rate")
    facts["learning rate"] = describe_learning_rate(learning_rate) if learning_rate else ""
    facts |= {title: f"{settings[name]}" for title, name in _NUMERIC_FACTS if settings.get(name) is not None}
    if curriculum := settings.get("curriculum"):
        shape = " × ".join(map(str, run.traversals[-1]["grid"] if run.traversals else curriculum["grid"]))
        order = _describe_plugin(curriculum.get("selector") or curriculum["ordering"])
        parts = shape, order, curriculum.get("pacing"), _describe_plugin(curriculum["prompt_scorer"])
        facts["curriculum"] = ", ".join(filter(None, parts))
    if dropped := sum(plan.get("dropped", {}).get("rows", 0) for plan in run.traversals):
        rows = sum(plan["rows"] for plan in run.traversals)
        facts["dropped"] = f"the hardest {dropped:,} of {rows:,} rows, by {run.traversals[-1]['dropped']['by']}"
    if groups := settings.get("groups"):
        replay = f", replay of {groups['replay_size']}" if groups.get("replay_size") else ""
        facts["groups"] = f"{_describe_plugin(groups['loss'])}, up to {groups['size']} responses{replay}"
    if scale := settings.get("reward_scale"):
        facts["reward scale"] = f"{scale:.4g}"
    if policy := settings.get("reference_policy"):
        facts["reference"] = f"{_describe_plugin(policy)}; updates: {len(run.of_kind('reference_update'))}"
    for kind in ("online", "offline"):
        if sampling := settings.get(kind):
            judge = f", judged by {_describe_plugin(sampling['judge'])}" if kind == "online" else ""
            labelled = "" if groups else f", {sampling['labels']} labels"
            facts[f"{kind} sampling"] = f"{_describe_plugin(sampling['sampler'])}{labelled}{judge}"
    if labels := settings.get("labels"):
        facts["labels"] = _describe_plugin(labels)
    return {name: text for name, text in facts.items() if text}


def _step_or_last(evaluation: files.Record) -> float:
    step = evaluation.get("step")
    return float("inf") if step is None else step


def _mark_earlier_evaluations(run: RunFiles) -> None:
    """Mark evaluations as optimistic if the run later used their prompts to select the evaluated checkpoint."""
    chosen = run.step_chosen_on_held_out
    if chosen is None:
        return
    for evaluation in run.evaluations.values():
        if evaluation.get("step") in (None, chosen) and Path(evaluation.get("data", "")).name == files.HELD_OUT:
            evaluation.setdefault("chose_weights", evaluation["prompts"])


def _trainer_state(output_dir: Path) -> tuple[Path, Any]:
    """Return the folder and the contents of the latest readable `trainer_state.json`."""
    paths = [*output_dir.glob("trainer_state.json"), *output_dir.glob("checkpoint-*/trainer_state.json")]
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
        try:
            return path.parent, json.loads(path.read_bytes())
        except ValueError:  # The trainer is still writing the file.
            continue
    raise CurriError(
        f"{output_dir} holds no run: it has no {files.RUN_FOLDER}/plan.json and no checkpoint. "
        "Name the trainer's output_dir."
    )


def _sampled_pairs(folder: Path) -> list[files.Record]:
    """Return a few pairs from the first and the latest round. A group is shown as its best and worst response."""
    rounds = sorted(folder.glob("round-*[0-9].jsonl"), key=lambda path: (len(path.name), path.name))
    shown = {f"round {int(path.stem[6:])}": files.read_lines(path, _PAIRS_SHOWN) for path in rounds[:1] + rounds[-1:]}
    steps = folder / "steps.jsonl"
    if steps.exists():
        shown["first steps"] = files.read_lines(steps, _PAIRS_SHOWN)
        shown["latest steps"] = files.read_last_lines(steps, _PAIRS_SHOWN)
    return [
        {"title": title, "prompt": group.prompt}
        | {side: response.text for side, response in zip(SIDES, group.extremes, strict=True)}
        | {f"score_{side}": response.reward for side, response in zip(SIDES, group.extremes, strict=True)}
        for title, records in shown.items()
        for group in map(Group.from_record, records)
    ]


def _read_training_arguments(path: Path) -> dict[str, float]:
    """Return the `_TRAINING_ARGUMENTS` that can be found in a `training_args.bin`, without unpickling it."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        values = (
            value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name and code.name != "MEMOIZE"
        )
        matches = [(name, value) for name, value in itertools.pairwise(values) if name in _TRAINING_ARGUMENTS]
        return {str(name): value for name, value in reversed(matches) if isinstance(value, int | float)}
    return {}


def _add_rate_test(rates: files.Record, prompts: int) -> None:
    """Add a `test` to `rates`: from per-prompt results if they can be recovered, or else from the stored interval."""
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


def _add_difference_test(figures: files.Record, prompts: int) -> None:
    difference = figures["preference_accuracy_difference"]
    model_rates = figures["preference_accuracy"].get("by_prompt")
    baseline_rates = figures["baseline_preference_accuracy"].get("by_prompt")
    if model_rates and baseline_rates:
        difference.update(difference_of_rates(model_rates[prompt] - baseline_rates[prompt] for prompt in model_rates))
    else:
        difference["test"] = _stored_test(difference["interval"], prompts)


def _stored_test(interval: list[float], prompts: int) -> files.Record:
    """Return a test that is decided by the stored interval, for a file that has no per-prompt results."""
    return {"outcome": decide(interval, prompts), "prompts": prompts, "is_stored_interval": True}


def _describe_plugin(described: Mapping[str, Any]) -> str:
    options = ", ".join(f"{name} {value}" for name, value in described.items() if name != "name" and value is not None)
    return described["name"] + (f" ({options})" if options else "")
