"""The search over learning rate, β and training length, which is the same for every arm."""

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
_STEPS_IN_RANGE = 5
_MOVES = list(itertools.product(("learning_rate", "beta", "length"), (-1, 1)))
_UNPRUNED_TRIALS = 3


@dataclass(frozen=True)
class Space:
    learning_rate: tuple[float, ...]
    """The lowest and the highest, as is `beta`."""
    beta: tuple[float, ...]
    length: tuple[float, ...]
    """The choices, as multiples of an arm's own epochs or steps."""

    @classmethod
    def around(cls, arms: Sequence[Any], given: Mapping[str, Any]) -> Self:
        """`arms` are each one's own arguments."""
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
        """To an arm's own settings."""
        found = {name: self._clip(name, getattr(args, name)) for name in ("learning_rate", "beta")}
        return found | {"length": min(self.length, key=lambda length: abs(math.log(length)))}

    def is_at_edge(self, learning_rate: float) -> bool:
        """Within the outer tenth of the range, on a log scale."""
        low, high = (math.log(self.learning_rate[end]) for end in (0, -1))
        return low < high and abs((math.log(learning_rate) - low) / (high - low) - 0.5) > 0.4

    def distributions(self) -> dict[str, Any]:
        found = {name: FloatDistribution(vars(self)[name][0], vars(self)[name][-1], log=True) for name in _CONTINUOUS}
        return found | {"length": CategoricalDistribution(self.length)}

    def rounded(self, parameters: Parameters) -> Parameters:
        return parameters | {name: self._clip(name, float(f"{parameters[name]:.2g}")) for name in _CONTINUOUS}

    def step(self, parameters: Parameters, name: str, direction: int) -> Parameters:
        """The next setting down (-1) or up (1) in one parameter. At the end of a range, the same setting."""
        values = vars(self)[name]
        if name == "length":
            return parameters | {name: values[min(max(values.index(parameters[name]) + direction, 0), len(values) - 1)]}
        moved = parameters[name] * (values[-1] / values[0]) ** (direction / _STEPS_IN_RANGE)
        return parameters | {name: self._clip(name, float(f"{moved:.2g}"))}

    def _clip(self, name: str, value: float) -> float:
        return min(max(value, vars(self)[name][0]), vars(self)[name][-1])


def untried_neighbours(space: Space, earlier: Sequence[files.Record], own: Parameters) -> list[Parameters]:
    """Of the best setting so far, those first whose kind of step has failed least often.

    While every trial has degenerated, the lowest learning rate counts as the best.
    """
    centre, best, failures = own, -math.inf, Counter[tuple[str, int]]()
    for record in earlier:
        tried, value = record["parameters"], record["value"] if record["state"] == "complete" else -math.inf
        is_better = value > best or (best == -math.inf and tried["learning_rate"] < centre["learning_rate"])
        for name in (name for name in tried if tried[name] != centre[name]):
            direction = 1 if tried[name] > centre[name] else -1
            failures[name, -direction if is_better else direction] += 1
        if is_better:
            centre, best = tried, value
    seen = [own, *(record["parameters"] for record in earlier)]
    neighbours = (space.step(centre, *move) for move in sorted(_MOVES, key=lambda move: failures[move]))
    return [each for each in neighbours if not any(_is_same(each, other) for other in seen)]


def _is_same(first: Parameters, second: Parameters) -> bool:
    """But for rounding to two digits, there and back."""
    return all(math.isclose(first[name], second[name], rel_tol=0.1) for name in first)


def choose(
    space: Space, own: Parameters, earlier: Sequence[files.Record], taken: Sequence[Parameters], seed: int
) -> Parameters:
    """The next trial's setting. It learns from the `earlier` trials, and avoids what others have `taken`.

    With a dozen trials, Optuna's samplers spend most on the corners of the space. So they choose only once every step
    from the best setting has been tried.
    """
    waiting = ([] if earlier else [own]) + untried_neighbours(space, earlier, own)
    if free := [each for each in waiting if not any(_is_same(each, other) for other in taken)]:
        return free[0]
    return space.rounded(_ask(space, earlier, seed).params)


class Pruner:
    """Holds one trial against those that have finished."""

    def __init__(self, space: Space, earlier: Sequence[files.Record]) -> None:
        self._trial = _ask(space, earlier, seed=0)

    def should_prune(self, look: int, value: float) -> bool:
        self._trial.report(value, look)
        return self._trial.should_prune()


def _ask(space: Space, earlier: Sequence[files.Record], seed: int) -> Any:
    """The trials' own records are the only store, so no kill can leave a study at odds with them."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_UNPRUNED_TRIALS, seed=seed % 2**32)
    # Below all others, and not below their median: a lower learning rate starts more slowly, and may end higher.
    pruner = optuna.pruners.PercentilePruner(100, n_startup_trials=_UNPRUNED_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    optuna.logging.set_verbosity(verbosity)
    study.add_trials([_finished(record, space) for record in earlier])
    return study.ask(space.distributions())


def changes(parameters: Parameters, arm: Arm) -> dict[str, Any]:
    """To the arm's settings. Rounds stretch with the run, so that a longer one does not get more judge calls."""
    found: dict[str, Any] = {name: parameters[name] for name in _CONTINUOUS}
    args, round_epochs = arm.recipe().args, arm.settings.get("resample_every")
    if isinstance(round_epochs, int):
        found["resample_every"] = math.ceil(round(parameters["length"] * round_epochs, 3))
    if args.max_steps > 0:
        return found | {"max_steps": max(1, round(parameters["length"] * args.max_steps))}
    return found | {"num_train_epochs": parameters["length"] * args.num_train_epochs}


def _finished(record: files.Record, space: Space) -> Any:
    """A degenerate trial is pruned with no value, which ranks it last."""
    is_whole = record["state"] == "complete"
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if is_whole else TrialState.PRUNED,
        value=record["value"] if is_whole else None,
        params=record["parameters"],
        distributions=space.distributions(),
        intermediate_values=dict(enumerate(record["looks"])) if is_whole or record["state"] == "pruned" else {},
    )
