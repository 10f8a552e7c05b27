"""The search, on made-up results."""

import math
import random

import pytest

from curri_plugins.evaluation.comparing.search import Pruner, Space, choose_parameters

SPACE = Space((1e-5, 1e-3), (0.03, 3), (0.5, 1, 2))
OWN = {"learning_rate": 1e-4, "beta": 0.3, "length": 1}


def search(value, trials):
    records = []
    for number in range(trials):
        found = value(parameters := choose_parameters(SPACE, OWN, records, [], number))
        state = "degenerate" if found is None else "complete"
        records.append({"parameters": parameters, "state": state, "value": found, "looks": [found] * 2})
    return records


@pytest.mark.parametrize("seed", range(20))
def test_a_dozen_trials_come_within_a_step_of_any_optimum(seed):
    rng = random.Random(seed)
    optimum = {name: math.exp(rng.uniform(*map(math.log, vars(SPACE)[name]))) for name in ("learning_rate", "beta")}
    optimum["length"] = rng.choice(SPACE.length)
    records = search(lambda tried: -sum(math.log(tried[name] / optimum[name]) ** 2 for name in tried), 12)
    best = max(records, key=lambda record: record["value"])["parameters"]
    assert best["length"] == optimum["length"]
    assert max(abs(math.log(best[name] / optimum[name])) for name in best) < math.log(1.7)


def test_while_every_trial_degenerates_the_learning_rate_falls():
    rates = [record["parameters"]["learning_rate"] for record in search(lambda tried: None, 4)]
    assert rates == [1e-4, 4e-5, 1.6e-5, 1e-5]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("devices", [2, 8])
def test_trials_that_run_side_by_side_differ_in_whatever_order_they_end(devices, seed):
    rng, records, running = random.Random(seed), [], []
    for number in range(12):
        if len(running) == devices:
            ended, value = running.pop(rng.randrange(devices)), rng.random()
            records.append({"parameters": ended, "state": "complete", "value": value, "looks": [value] * 2})
        running.append(choose_parameters(SPACE, OWN, records, running, number))
    tried = [*running, *(record["parameters"] for record in records)]
    assert len({tuple(sorted(each.items())) for each in tried}) == 12
    assert OWN in tried


def test_only_a_trial_that_is_behind_all_others_is_pruned():
    records = search(lambda tried: tried["learning_rate"], 3)
    lowest = min(record["value"] for record in records)
    assert [Pruner(SPACE, records).should_prune(0, lowest * by) for by in (0.9, 1.1)] == [True, False]
