"""The tasks on which each method is tuned, and their arms. A task is one call of `compare`."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.study import people, sentiment, solvable

Settings = dict[str, Any]

BEST_WORST, ALL_PAIRS = BASELINES = ("stock_best_worst", "stock_all_pairs")


@dataclass(frozen=True)
class Arm:
    changes: Settings
    control: str | None
    """The arm that lacks only what this one tests."""


@dataclass(frozen=True)
class Task:
    title: str
    prepare: Callable[[Path, Path, Path], None]
    """From the folder of public data, it writes the initial model's folder and the file to train on."""
    metric: Callable[[str], Any]
    config: Settings
    """What the baselines run, and each arm changes. The first trial of an arm has its own learning rate and β."""
    arms: dict[str, Arm]
    search: Settings
    trials: int
    seeds: int
    baselines: tuple[str, ...] = BASELINES


_PLAIN = {
    "groups": False,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 50,
    "no_health": True,  # The checks run, and rule no trial out: the best of stock TRL may well be degenerate.
}
_TRAVERSAL = {"curriculum": True, "pacing": "proportional"}
"""Of the grid, once over the whole run."""
_GROUPS = {"groups": True, "group_size": 8}


def _stored_arms(groups: Settings, new_tokens: int, every: int) -> dict[str, Arm]:
    """The papers' methods get all pairs, which is the better baseline."""
    sampling = {"max_new_tokens": new_tokens}
    traversal = _TRAVERSAL | {"prompt_scorer": {"name": "perplexity_spread", **sampling}}
    policy = {"name": "kl_adaptive", "every": every, "max_kl": None, **sampling}
    moving, pairs = {"reference_policy": policy}, {"pairs": "all"}
    return {
        "curriculum": Arm(pairs | traversal, ALL_PAIRS),
        "kl_adaptive": Arm(pairs | moving, ALL_PAIRS),
        "kl_budget": Arm(pairs | {"reference_policy": policy | {"max_kl": 0.5}}, "kl_adaptive"),
        "curriculum+kl": Arm(pairs | traversal | moving, ALL_PAIRS),
        "groups": Arm(groups, ALL_PAIRS),
        **{loss: Arm(groups | {"group_loss": loss}, "groups") for loss in ("regression", "infonca", "lipo")},
        "groups+curriculum": Arm(groups | traversal, "groups"),
    }


def _dropping(learning_rate: float, beta: float) -> dict[str, Arm]:
    """The scorer's own settings are fixed, so that all trials share its scores."""
    scorer = {"name": "held_out_margin", "learning_rate": learning_rate, "beta": beta}
    margin = _TRAVERSAL | {"pairs": "all", "pair_scorer": scorer, "grid": [1, 1], "drop_hardest": 0.3}
    return {"margin+drop": Arm(margin, ALL_PAIRS)}


def _only(arms: dict[str, Arm], names: str) -> dict[str, Arm]:
    return {name: arms[name] for name in names.split()}


_SOLVABLE_STEPS = 216
_SOFT = {"beta": solvable.BETA, "reward_scale": 1}  # The optimal policy is defined on that scale.
_SOLVABLE = _PLAIN | {
    "test_size": solvable.HELD_OUT_PROMPTS / (solvable.TRAINING_PROMPTS + 2 * solvable.HELD_OUT_PROMPTS),
    "max_steps": _SOLVABLE_STEPS,
    "per_device_train_batch_size": 32,
    "learning_rate": 1e-3,
    "beta": 1.0,
    # TRL appends an end token to a stored response. This takes it off one of full length, as online.
    "max_length": 2 * solvable.LENGTH,
    "no_packing": True,
}


def of_two(sampler: str, **options: Any) -> Settings:
    """Return the sampler with two responses per prompt, also on groups."""
    return {"name": sampler, "candidates": 2, **options}


def _online(judge: Any, batch: int = 32, rounds: int = 3) -> Settings:
    epochs = _SOLVABLE_STEPS * batch // solvable.TRAINING_PROMPTS
    sampling = {"sampler": of_two("on_policy"), "max_new_tokens": solvable.LENGTH, "temperature": solvable.TEMPERATURE}
    return _SOFT | sampling | {"judge": judge, "per_device_train_batch_size": batch, "resample_every": epochs // rounds}


def _solvable_arms() -> dict[str, Arm]:
    """A step has about 64 responses. Each prompt has six judged."""
    stored = _stored_arms(_SOFT | _GROUPS | {"per_device_train_batch_size": 11}, solvable.LENGTH, 12)
    return _only(stored, "kl_adaptive kl_budget groups regression infonca lipo groups+curriculum")


def _online_arms(judge: Any) -> dict[str, Arm]:
    """As many are judged: two in each of three rounds."""
    mix_p, hot, replay = {"sampler": of_two("mix_p")}, {"temperature": 1.0}, _online(judge, batch=16) | _GROUPS
    return {
        "on_policy": Arm(_online(judge), BEST_WORST),
        "mix_p": Arm(_online(judge) | mix_p, "on_policy"),
        "replay": Arm(replay, "on_policy"),
        "replay_t1": Arm(replay | hot, "replay"),
        "replay_t1+mix_p": Arm(replay | hot | mix_p, "replay_t1"),
    }


def _late_arms(judge: Any) -> dict[str, Arm]:
    """Mix-P's claim is about the last stretch of convergence, which takes many more judge calls."""
    rounds = _online(judge, rounds=36) | {"temperature": 1.0}
    return {"on_policy": Arm(rounds, None), "mix_p": Arm(rounds | {"sampler": "mix_p"}, "on_policy")}


def _solvable(
    title: str, judge: Any, arms: dict[str, Arm], lengths: Any = (1 / 6, 0.5, 1, 2), baselines: Any = BASELINES
) -> Task:
    def prepare(_: Path, model: Path, data: Path) -> None:
        solvable.prepare(model, data, judge)

    search = {"learning_rate": (1e-4, 1e-2), "beta": (0.03, 3), "length": lengths}
    return Task(title, prepare, solvable.NegativeGap, _SOLVABLE, arms, search, 12, 10, baselines)


def _people(title: str, read: Any, file: str, names: str, is_flipped: bool = False) -> Task:
    """A step has 36 responses."""

    def prepare(public: Path, model: Path, data: Path) -> None:
        people.prepare(model, data, read(public / file, random.Random(0)), is_flipped)

    config = _PLAIN | {"max_steps": 70, "per_device_train_batch_size": 18, "learning_rate": 1e-4, "beta": 0.1}
    arms = _stored_arms(_GROUPS | {"reward_scale": 1, "per_device_train_batch_size": 6}, 8, 14) | _dropping(1e-4, 0.1)
    arms["groups_hard"] = Arm(arms["groups"].changes | {"labels": "hard", "reward_scale": None}, ALL_PAIRS)
    search = {"learning_rate": (1e-5, 1e-3), "beta": (0.01, 3), "length": (0.5, 1, 2)}
    return Task(title, prepare, people.Accuracy, config, _only(arms, names), search, 9, 5)


def _cloze() -> Task:
    """It has more prompts than TruthfulQA, and a weaker signal, which high learning rates wipe out."""
    task = _people("Cloze norms", people.cloze, "cloze_norms.jsonl", "curriculum kl_adaptive groups infonca lipo")
    config = task.config | {"max_steps": 90, "learning_rate": 1e-5}
    search = task.search | {"learning_rate": (1e-6, 1e-4), "length": (0.5, 1, 2, 4)}
    # The search for all pairs stops short of the longest runs, at which the methods on top of them do best.
    arms = {"all_pairs_long": Arm({"pairs": "all", "max_steps": 360}, ALL_PAIRS)} | {
        name: replace(arm, control="all_pairs_long") if arm.control == ALL_PAIRS else arm
        for name, arm in task.arms.items()
    }
    return replace(task, config=config, arms=arms, search=search, trials=12)


def _sentiment() -> Task:
    """With soft labels at this scale and β, the loss has the metric's own optimum."""
    prompts = sentiment.TRAINING_PROMPTS + 2 * sentiment.HELD_OUT_PROMPTS
    config = _PLAIN | {
        "test_size": sentiment.HELD_OUT_PROMPTS / prompts,
        "max_length": sentiment.STEM + sentiment.LENGTH,
    }
    config |= {"max_steps": 167, "per_device_train_batch_size": 6, "learning_rate": 1e-5, "beta": sentiment.BETA}
    arms = {"groups": Arm(_GROUPS | {"reward_scale": 1}, None)}
    search = {"learning_rate": (2.5e-6, 4e-5), "beta": (sentiment.BETA,), "length": (1,)}
    return Task("Sentiment", sentiment.prepare, sentiment.Objective, config, arms, search, 5, 5, baselines=())


def _same_settings(task: Task, title: str, new_tokens: int, shuffled: dict[str, Settings]) -> Task:
    """The default curriculum against shuffling, with no search: both get the settings that were tuned for shuffling."""
    scorer = {"prompt_scorer": {"name": "perplexity_spread", "max_new_tokens": new_tokens}}
    arms = {}
    for name, changes in shuffled.items():
        curriculum = {"curriculum": True} | ({} if "judge" in changes else scorer)
        arms |= {name: Arm(changes, None), f"{name}+curriculum": Arm(changes | curriculum, name)}
    return replace(task, title=title, arms=arms, search=task.search | {"length": (1,)}, trials=1, baselines=())


def _with_targets(task: Task, target: float) -> Task:
    """Tuned groups, against the same with a KL target in place of the learning rate. `target` is about their own KL."""
    tuned = task.arms["groups"]
    targets = {f"target_{each:g}": each for each in (target, target / 5)} | {"target_auto": "auto"}
    arms = {name: Arm(tuned.changes | {"target_kl": each}, "groups") for name, each in targets.items()}
    title = f"{task.title.partition(':')[0]}: a KL target"
    return replace(task, title=title, arms={"groups": tuned} | arms, seeds=5)


def _orders(tasks: dict[str, Task]) -> dict[str, Task]:
    def tuned(task: str, pairs: tuple[float, float, int], groups: tuple[float, float, int]) -> dict[str, Settings]:
        names = "learning_rate", "beta", "max_steps"
        return {
            "pairs": {"pairs": "all"} | dict(zip(names, pairs, strict=True)),
            "groups": tasks[task].arms["groups"].changes | dict(zip(names, groups, strict=True)),
        }

    rounds = tasks["online"].arms["on_policy"].changes
    online = {"rounds": rounds, "steps": rounds | {"resample_every": "step", "curriculum": False}}
    settings = {
        "dense": ("exact", "online", 3, online),
        "order_exact": ("exact", "stored", 3, tuned("exact", (1e-3, 1.0, 432), (1e-3, 0.1, 432))),
        "order_noisy": ("noisy", "stored", 3, tuned("noisy", (1e-3, 0.4, 216), (4e-4, 0.1, 216))),
        "order_truthfulqa": ("truthfulqa", "stored", 8, tuned("truthfulqa", (1e-4, 0.032, 140), (1e-5, 0.1, 70))),
    }
    return {
        name: _same_settings(tasks[task], f"{tasks[task].title}: the default curriculum, {how}", tokens, arms)
        for name, (task, how, tokens, arms) in settings.items()
    }


_EXACT, _NOISY = solvable.exact_judge, solvable.noisy_judge
_NOISY_ARMS = _solvable_arms() | _online_arms(_NOISY) | _dropping(1e-3, 1.0)
_TRUTHFULQA = people.truthfulqa, "truthfulqa_answers.csv"
TASKS = {
    "exact": _solvable("The solvable task, with an exact judge", _EXACT, _solvable_arms()),
    "online": _solvable("The solvable task, in three rounds", _EXACT, _online_arms(_EXACT), baselines=(BEST_WORST,)),
    "noisy": _solvable("The solvable task, with a noisy judge", _NOISY, _NOISY_ARMS),
    "late": _solvable("The solvable task, in 36 rounds", _EXACT, _late_arms(_EXACT), (2,), baselines=()),
    "truthfulqa": _people("TruthfulQA", *_TRUTHFULQA, "curriculum+kl margin+drop groups groups_hard"),
    "flipped": _people("TruthfulQA, flipped", *_TRUTHFULQA, "margin+drop groups_hard", True),
    "cloze": _cloze(),
}
TASKS |= _orders(TASKS)
_TARGETS = {"exact": 1, "noisy": 0.5, "truthfulqa": 0.15}
TASKS |= {f"target_{name}": _with_targets(TASKS[f"order_{name}"], target) for name, target in _TARGETS.items()}
TASKS["sentiment"] = _with_targets(_sentiment(), 0.4)
