import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curri_plugins.curriculum.grid import build_grid, build_grid_spreading_ties, quantile_bins

tied_scores = st.lists(st.integers(0, 6).map(float), min_size=1, max_size=60)


def plain_bins(values, bins):
    ordered = sorted(values)
    raw = [bins * (2 * ordered.index(value) + ordered.count(value)) // (2 * len(values)) for value in values]
    return [sorted(set(raw)).index(number) + 1 for number in raw]


@given(tied_scores, st.integers(1, 8))
def test_bins_follow_the_formula(values, bins):
    assert quantile_bins(np.array(values), bins).tolist() == plain_bins(values, bins)


def test_a_hole_is_closed():
    # The 8 zeros are centred on 4/10 and the ones on 9/10: bins 2 and 3 of 3, renumbered 1 and 2.
    assert quantile_bins(np.array([0.0] * 8 + [1.0] * 2), 3).tolist() == [1] * 8 + [2] * 2


def test_the_first_cell_has_simple_prompts_and_clear_pairs():
    grid = build_grid(np.array([1.0, 1.0, 9.0, 9.0]), np.array([5.0, 0.5, 5.0, 5.0]), (2, 2))
    assert {cell: rows.tolist() for cell, rows in grid.cells.items()} == {(1, 1): [0], (1, 2): [1], (2, 1): [2, 3]}
    assert grid.empty_cells == [(2, 2)]


@given(tied_scores, st.integers(1, 4), st.integers(1, 4))
def test_spread_ties_are_all_kept_and_shared_by_size(gaps, k, m):
    gaps = np.array(gaps)
    cells = build_grid_spreading_ties(np.arange(len(gaps)) % 5.0, gaps, (k, m), np.random.default_rng(0)).cells
    assert sorted(np.concatenate(list(cells.values()))) == list(range(len(gaps)))
    for rows in cells.values() if gaps.any() else ():
        fair_share = (gaps == 0).sum() * (gaps[rows] != 0).sum() / (gaps != 0).sum()
        assert abs((gaps[rows] == 0).sum() - fair_share) < 1
