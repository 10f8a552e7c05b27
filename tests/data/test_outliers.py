"""One wrong score does not move `reward_scale="auto"`, and the audit names it."""

import json
import math
import random
from dataclasses import asdict

import pandas
import pytest

from curri_plugins import audit
from curri_plugins.sampling.scale import RewardScale
from tests import tiny

SCORERS = {
    "likert": lambda rng: rng.randint(1, 4),
    "binary": lambda rng: int(rng.random() < 0.3),
    "mostly tied": lambda rng: rng.choices([5, 4, 3, 1], [90, 6, 3, 1])[0],
    "normal": lambda rng: rng.gauss(0, 3),
    "accuracy with a length penalty": lambda rng: (rng.random() < 0.1) - rng.random() / 100,
}


def scores(name, size=4, prompts=200, seed=0):
    rng = random.Random(seed)
    return [[SCORERS[name](rng) for _ in range(size)] for _ in range(prompts)]


def scale_of(groups):
    scale = RewardScale("auto")
    scale.observe(groups)
    return scale


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("size", [2, 4, 16])
def test_clean_scores_give_the_root_mean_square_and_an_outlier_does_not_move_it(name, size):
    for seed in range(5):
        groups = scores(name, size, seed=seed)
        clean = scale_of(groups).value
        assert clean == pytest.approx(tiny.automatic_scale(groups))
        for outlier in (400, -9999, 1e300, math.inf, math.nan):
            groups[7][0] = outlier
            assert scale_of(groups).value == pytest.approx(clean, rel=0.1)


@pytest.mark.parametrize("position", [0, 3, 11])
def test_scores_that_arrive_step_by_step_through_checkpoints_give_the_same_scale(position):
    groups = scores("likert", prompts=12)
    others = groups[:position] + groups[position + 1 :]
    groups[position][0] = 400
    scale = RewardScale("auto")
    for group in groups:
        scale.observe([group])
        scale = RewardScale(**json.loads(json.dumps(asdict(scale))))
    assert scale.value == pytest.approx(tiny.automatic_scale(others))


def test_a_stored_scale_is_kept_and_one_that_is_not_yet_fixed_goes_on():
    stored = {"setting": "auto", "prompts": 8, "variances": 32.0}
    fixed = RewardScale(**stored, is_fixed=True)
    unfixed = RewardScale(**stored, is_fixed=False)
    for scale in (fixed, unfixed):
        scale.observe([[0, 4], [0, 400]])
    assert fixed.value == 0.5
    assert unfixed.value == pytest.approx(math.sqrt(9 / (32 + 8)))  # The variance of 0 and 4 is 8.


def test_the_state_does_not_grow_with_the_dataset():
    assert len(json.dumps(asdict(scale_of(scores("normal", prompts=5000))))) < 200


def test_the_audit_names_the_line_and_the_score(tmp_path):
    rows = [
        {"prompt": f"p{number}", "response": f"r{number} {index}", "score": score}
        for number, group in enumerate(scores("likert"))
        for index, score in enumerate(group)
    ]
    assert audit(rows)["findings"]["outlying_score"]["count"] == 0
    rows[30]["score"] = 400
    pandas.DataFrame(rows).to_csv(tmp_path / "scores.csv", index=False)
    (found,) = audit(tmp_path / "scores.csv")["findings"]["outlying_score"]["examples"]
    assert (found["line"], found["responses"]) == (32, [{"text": "r7 2", "score": 400}])
    assert found["note"].startswith("the score is 400")


def test_the_audit_names_the_side_of_a_pair():
    pair = {"chosen": "a", "rejected": "b", "score_chosen": 3, "score_rejected": 1}
    rows = [pair | {"prompt": f"p{number}"} for number in range(20)]
    rows[4]["score_rejected"] = -99
    (found,) = audit(rows)["findings"]["outlying_score"]["examples"]
    assert (found["line"], found["note"]) == (4, "score_rejected is -99, and the median score is 2")
