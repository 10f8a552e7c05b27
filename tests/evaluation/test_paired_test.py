import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from benchmarks import paired_test as simulation
from curri_plugins import CurriError
from curri_plugins.base.intervals import MIN_PROMPTS, paired_test
from curri_plugins.evaluation.comparing.results import paired_test_over_seeds
from curri_plugins.evaluation.statistics import length_controlled, rate


def differences(wins, ties, losses):
    return [1] * wins + [0] * ties + [-1] * losses


def test_the_interval_by_hand():
    # With the added win and loss there are 77 values, whose sum is 13 and whose squares sum to 17.
    half_width = 1.9917 * math.sqrt((17 - 13**2 / 77) / 76 / 77)  # Student's quantile at 76 degrees of freedom.
    test = paired_test(differences(14, 60, 1))
    assert test.interval == pytest.approx((13 / 77 - half_width, 13 / 77 + half_width), abs=1e-4)
    assert (test.mean, test.wins, test.ties, test.losses, test.outcome) == (13 / 75, 14, 60, 1, "better")


@pytest.mark.parametrize("ties", [60, 10_000])
@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (6, 0), (7, 1), (8, 1), (9, 2), (10, 2), (14, 1)])
def test_among_many_ties_it_decides_as_the_exact_sign_test_does(wins, ties, losses):
    expected = "better" if binomtest(wins, wins + losses).pvalue < 0.05 else "no_difference"
    assert paired_test(differences(wins, ties, losses)).outcome == expected


def test_rounding_errors_count_no_more_than_ties():
    assert paired_test([1] * 5 + [1e-9, -1e-9] * 35).outcome == "no_difference"


def test_too_few_prompts_get_no_verdict_however_many_pairs_they_have():
    def outcome(prompts):
        return rate([(prompt, 1.0) for prompt in range(prompts) for _ in range(10)])["test"]["outcome"]

    assert (outcome(MIN_PROMPTS - 1), outcome(MIN_PROMPTS)) == ("too_few_prompts", "better")


@given(st.lists(st.just(0) | st.integers(-1000, 1000), min_size=MIN_PROMPTS), st.sampled_from([2**-30, 2**30]))
def test_the_interval_holds_the_mean_and_follows_the_scale_and_the_sign(values, scale):
    test = paired_test(values)
    low, high = test.interval
    assert low <= test.mean <= high
    mirrored = paired_test(-scale * value for value in values)
    assert mirrored.interval == pytest.approx((-scale * high, -scale * low), rel=1e-9, abs=0)
    assert (mirrored.outcome == "worse") == (test.outcome == "better") == (low > 0)


@pytest.mark.parametrize("values", [[], [1, math.nan], [math.inf, 0]])
def test_missing_and_infinite_differences_are_refused(values):
    with pytest.raises(CurriError, match="a finite difference for each"):
        paired_test(values)


def test_length_control_and_seeds_treat_ties_in_the_same_way():
    outcomes = [(prompt, (1 + value) / 2) for prompt, value in enumerate(differences(14, 60, 1))]
    gaps = [4, -4] * 7 + [0] * 61
    controlled = length_controlled(outcomes, gaps)
    assert controlled["test"]["outcome"] == "better"
    assert controlled["interval"] == pytest.approx(rate(outcomes)["interval"], abs=0.005)
    for wins, expected in ((5, "no_difference"), (6, "better")):
        assert paired_test_over_seeds(np.tile(differences(wins, 60, 0), (3, 1))).outcome == expected


@pytest.mark.parametrize("prompts", [20, 75])
@pytest.mark.parametrize("name", simulation.EQUAL)
def test_equal_models_are_seldom_called_different(name, prompts):
    assert sum(simulation.shares(simulation.EQUAL[name], prompts, tries=300)) < 0.08  # 5%, and sampling error.


@pytest.mark.parametrize("name", simulation.BETTER)
def test_a_better_model_is_usually_found(name):
    better, worse = simulation.shares(simulation.BETTER[name], prompts=200, tries=50)
    assert better > 0.7
    assert worse == 0
