from hypothesis import given, settings
from hypothesis import strategies as st

from curri_plugins.training.features.groups import balance


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 5), st.integers(1, 4), st.data())
def test_every_row_stays_and_no_two_batches_differ_by_more_than_a_row(batches, size, data):
    costs = data.draw(st.lists(st.integers(1, 100), min_size=batches * size, max_size=batches * size))
    order = balance(range(len(costs)), costs, batches)
    loads = [sum(costs[row] for row in order[start : start + size]) for start in range(0, len(order), size)]
    assert sorted(order) == list(range(len(costs)))
    assert max(loads) - min(loads) <= max(costs)
