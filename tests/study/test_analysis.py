import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.study.analysis import Estimate, gain_at_equal_kl, paired


def run(*points):
    curve = [[step, *point] for step, point in enumerate(points)]
    return {"start_reward": 0.0, "kl": points[-1][0], "reward": points[-1][1], "curve": curve}


def test_differences_are_paired_by_seed():
    # The differences are 1, 2 and 3: mean 2, deviation 1, and t(0.975; 2) / √3 = 4.3027 / 1.7321.
    found = paired({0: 11, 1: 52, 2: -7, 3: 99}, {2: -10, 1: 50, 0: 10}, lambda ours, theirs: ours - theirs)
    assert found == pytest.approx((2, 2.4841), abs=1e-4)
    assert not found.excludes_zero
    assert Estimate.of([-4, -5, -6]).excludes_zero


def test_one_seed_shows_nothing():
    assert not Estimate.of([100]).excludes_zero


def test_going_further_on_the_same_curve_is_no_gain():
    assert gain_at_equal_kl(run((1, 1), (9, 3), (16, 4)), run((4, 2))) == pytest.approx(0)


def test_a_better_curve_is_a_gain():
    # √4 is halfway from √1 to √9, where the first run had (2 + 6) / 2.
    assert gain_at_equal_kl(run((1, 2), (9, 6)), run((4, 3))) == pytest.approx(1)


def test_a_run_that_turned_back_counts_where_it_ended():
    assert gain_at_equal_kl(run((9, 1), (4, 5)), run((16, 4))) == pytest.approx(5 - 2)


runs = st.lists(st.tuples(st.floats(0.01, 50), st.floats(-9, 9)), min_size=1, max_size=5).map(lambda some: run(*some))


@given(runs, runs)
def test_one_run_gains_what_the_other_loses(first, second):
    assert gain_at_equal_kl(first, second) == -gain_at_equal_kl(second, first)
