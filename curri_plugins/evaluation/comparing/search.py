"""Searches over the learning rate, β and the training length, in the same way for every arm."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from curri_plugins.base import files
from curri_plugins.base.checks import Moderate, Positive, check, check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.evaluation.comparing.arms import Arm

Parameters = dict[str, float]

_CONTINUOUS = ("learning_rate", "beta")

# Number of steps, on a log scale, in which the search crosses the range of a continuous parameter.
_STEPS_IN_RANGE = 5

# The possible steps from a setting: a parameter, and a direction.
_MOVES = list(itertools.product(("learning_rate", "beta", "length"), (-1, 1)))

# Number of trials that must finish before Optuna prunes a trial or fits its sampler.
_UNPRUNED_TRIALS = 3


@dataclass(frozen=True)
class Space:
    """The hyperparameter values that the search may try."""

    learning_rate: tuple[float, ...]
    """The lowest and the highest value. `beta` has the same form."""
    beta: tuple[float, ...]
    length: tuple[float, ...]
    """The choices, as multiples of an arm's own epochs or steps."""

    @classmethod
    def around(cls, arms: Sequence[Any], given: Mapping[str, Any]) -> Self:
        """Return a space around the training arguments of the `arms`, with the ranges in `given` as overrides."""
        rates, betas = ([getattr(args, name) for args in arms] for name in _CONTINUOUS)
        for value in (*rates, *betas):
            check("learning_rate and beta", value, Positive)
        ranges = {
            "learning_rate": (min(rates) / 10, max(rates) * 10),
            "beta": (min(betas) / 3, max(betas) * 10),
            "length": (0.5, 1, 2),
        }
        if not isinstance(given, Mapping):
            raise CurriError("search must map names to ranges, as in {learning_rate: [1e-5, 1e-3]}.")
        for name, values in given.items():
            check_choice("search", name, ranges)
            ranges[name] = tuple(values) if isinstance(values, list | tuple) else (values,)
            if not ranges[name] or (name != "length" and len(ranges[name]) > 2):
                raise CurriError(f"The search over {name} takes one value, or its lowest and its highest.")
        for name, values in ranges.items():
            for value in values:
                check(f"search: {name}", value, Moderate)
        return cls(
            **{name: tuple(sorted(float(f"{value:.6g}") for value in values)) for name, values in ranges.items()}
        )

    def nearest(self, args: Any) -> Parameters:
        """Return the point in the space that is nearest to an arm's training arguments."""
        continuous = {name: self._clip(name, getattr(args, name)) for name in ("learning_rate", "beta")}
        return continuous | {"length": min(self.length, key=lambda length: abs(math.log(length)))}

    def is_at_edge(self, learning_rate: float) -> bool:
        """Return whether `learning_rate` is in the lowest or highest tenth of its range, on a log scale."""
        low, high = (math.log(self.learning_rate[end]) for end in (0, -1))
        return low < high and abs((math.log(learning_rate) - low) / (high - low) - 0.5) > 0.4

    def distributions(self) -> dict[str, Any]:
        continuous = {
            name: FloatDistribution(vars(self)[name][0], vars(self)[name][-1], log=True) for name in _CONTINUOUS
        }
        return continuous | {"length": CategoricalDistribution(self.length)}

    def rounded(self, parameters: Parameters) -> Parameters:
        return parameters | {name: self._clip(name, float(f"{parameters[name]:.2g}")) for name in _CONTINUOUS}

    def step(self, parameters: Parameters, name: str, direction: int) -> Parameters:
        """Move one parameter a step down (-1) or up (1). At the end of its range, the parameter stays unchanged."""
        values = vars(self)[name]
        if name == "length":
            index = values.index(parameters[name]) + direction
            return parameters | {name: values[min(max(index, 0), len(values) - 1)]}
        moved = parameters[name] * (values[-1] / values[0]) ** (direction / _STEPS_IN_RANGE)
        return parameters | {name: self._clip(name, float(f"{moved:.2g}"))}

    def _clip(self, name: str, value: float) -> float:
        return min(max(value, vars(self)[name][0]), vars(self)[name][-1])


def choose_parameters(
    space: Space, own: Parameters, earlier: Sequence[files.Record], taken: Sequence[Parameters], seed: int
) -> Parameters:
    """Return the next trial's parameters, learning from the `earlier` trials and avoiding those that are `taken`.

    The first trial uses the arm's `own` parameters. With only a dozen trials, Optuna's samplers spend most of them in
    the corners of the space, so Optuna chooses only after every step from the best setting has been tried.
    """
    candidates = ([] if earlier else [own]) + _untried_neighbours(space, earlier, own)
    if free := [each for each in candidates if not any(_is_same(each, other) for other in taken)]:
        return free[0]
    return space.rounded(_ask(space, earlier, seed).params)


class Pruner:
    """Decides whether to stop a trial early, by comparing it with the trials that have finished."""

    def __init__(self, space: Space, earlier: Sequence[files.Record]) -> None:
        self._trial = _ask(space, earlier, seed=0)

    def should_prune(self, step: int, value: float) -> bool:
        self._trial.report(value, step)
        return self._trial.should_prune()


def trainer_settings(parameters: Parameters, arm: Arm) -> dict[str, Any]:
    """Return the changes to the arm's settings that apply `parameters`.

    Sampling rounds are stretched with the run, so that a longer run does not get more judge calls.
    """
    settings: dict[str, Any] = {name: parameters[name] for name in _CONTINUOUS}
    args = arm.recipe().args
    round_epochs = arm.settings.get("resample_every")
    if isinstance(round_epochs, int):
        settings["resample_every"] = math.ceil(round(parameters["length"] * round_epochs, 3))
    if args.max_steps > 0:
        return settings | {"max_steps": max(1, round(parameters["length"] * args.max_steps))}
    return settings | {"num_train_epochs": parameters["length"] * args.num_train_epochs}


def _untried_neighbours(space: Space, earlier: Sequence[files.Record], own: Parameters) -> list[Parameters]:
    """Return the untried neighbours of the best setting so far, starting with the moves that have failed least often.

    As long as every trial has degenerated, the one with the lowest learning rate counts as the best.
    """
    centre = own
    best = -math.inf
    failures: Counter[tuple[str, int]] = Counter()
    for record in earlier:
        tried = record["parameters"]
        value = record["value"] if record["state"] == "complete" else -math.inf
        is_better = value > best or (best == -math.inf and tried["learning_rate"] < centre["learning_rate"])
        for name in tried:
            if tried[name] != centre[name]:
                direction = 1 if tried[name] > centre[name] else -1
                # A move that helped counts as a failure of the opposite move.
                failures[name, -direction if is_better else direction] += 1
        if is_better:
            centre = tried
            best = value
    seen = [own, *(record["parameters"] for record in earlier)]
    neighbours = (space.step(centre, *move) for move in sorted(_MOVES, key=lambda move: failures[move]))
    return [each for each in neighbours if not any(_is_same(each, other) for other in seen)]


def _is_same(first: Parameters, second: Parameters) -> bool:
    """Return whether two settings are equal, apart from rounding to two digits in a step and in the step back."""
    return all(math.isclose(first[name], second[name], rel_tol=0.1) for name in first)


def _ask(space: Space, earlier: Sequence[files.Record], seed: int) -> Any:
    """Return a new Optuna trial from a study that is rebuilt from the `earlier` records.

    The records are the only storage, so a killed process cannot leave a study that disagrees with them.
    """
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_UNPRUNED_TRIALS, seed=seed % 2**32)
    # Prune below the worst trial, not the median: a lower learning rate starts more slowly, and may end higher.
    pruner = optuna.pruners.PercentilePruner(100, n_startup_trials=_UNPRUNED_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials([_as_optuna_trial(record, space) for record in earlier])
    return study.ask(space.distributions())


def _as_optuna_trial(record: files.Record, space: Space) -> Any:
    """Convert a record to an Optuna trial. A degenerate trial is pruned with no value, which ranks it last."""
    is_complete = record["state"] == "complete"
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
        value=record["value"] if is_complete else None,
        params=record["parameters"],
        distributions=space.distributions(),
        intermediate_values=dict(enumerate(record["looks"])) if is_complete or record["state"] == "pruned" else {},
    )
