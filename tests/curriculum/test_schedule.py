import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curri_plugins.curriculum.schedule import build_schedule, build_schedule_per_epoch
from curri_plugins.plugins.protocols import Traversal
from curri_plugins.training.timeline import GenerationTimeline, Timeline


def cells_of(sizes):
    return {(1, m + 1): rows for m, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]))}


@st.composite
def runs(draw):
    sizes = draw(st.lists(st.integers(1, 60), min_size=1, max_size=9))
    batch, accumulation, rows = draw(st.integers(1, 8)), draw(st.integers(1, 4)), sum(sizes)
    epoch_rows = rows - rows % batch if rows >= batch and draw(st.booleans()) else rows
    epoch_steps = math.ceil(epoch_rows / (batch * accumulation))
    steps = draw(
        st.one_of(st.integers(1, 80), st.sampled_from([0.5, 1, 2, 3]).map(lambda e: math.ceil(e * epoch_steps)))
    )
    return sizes, Timeline(steps, epoch_rows, batch * accumulation, batch).step_sizes(range(steps))


@settings(max_examples=400)
@given(runs(), st.sampled_from(["proportional", "equal"]), st.sampled_from([0, 0.1, 0.5, 1]), st.integers(0, 3))
def test_invariants(run, pacing, smoothing, seed):
    sizes, step_sizes = run
    cells = cells_of(sizes)
    schedule = build_schedule(cells, step_sizes, pacing=pacing, smoothing=smoothing, seed=seed)
    again = build_schedule(cells, step_sizes, pacing=pacing, smoothing=smoothing, seed=seed)
    assert np.array_equal(schedule.slots, again.slots)

    # The trainer's steps, each of its own size, in stages that hold every cell once and in order.
    assert [len(schedule.rows_at(step)) for step in schedule.steps] == step_sizes.tolist()
    assert [step for stage in schedule.stages for step in stage.steps] == list(range(len(step_sizes)))
    assert [cell for stage in schedule.stages for cell in stage.cells] == list(cells)
    for stage in schedule.stages:
        assert np.isin(np.concatenate([schedule.rows_at(step) for step in stage.steps]), stage.rows).any()

    visits = np.bincount(schedule.slots, minlength=sum(sizes))
    if pacing == "proportional":
        assert np.ptp(visits) <= 1  # So whole epochs give every row just as many visits as a stock run.
    else:
        assert np.ptp([len(stage.steps) for stage in schedule.stages]) <= 1
        assert len(schedule.stages) == min(len(cells), len(step_sizes))
        assert all(np.ptp(visits[stage.rows]) <= 1 for stage in schedule.stages)
    if not smoothing and pacing == "proportional":
        assert (np.diff(np.repeat(np.arange(len(sizes)), sizes)[schedule.slots]) >= 0).all()

    last = len(step_sizes) - 1
    filled = schedule.rows_at(last, multiple_of=7)
    assert len(filled) % 7 == 0
    assert np.isin(filled[step_sizes[last] :], schedule.stage_at(last).rows).all()


@pytest.mark.parametrize("pacing", ["proportional", "equal"])
def test_smoothing_fades_the_previous_cell_out_linearly(pacing):
    schedule = build_schedule(cells_of([10_000, 10_000]), [100] * 200, pacing=pacing, smoothing=0.1)
    stage = schedule.stages[1]
    shares = np.array([(schedule.rows_at(step) < 10_000).mean() for step in stage.steps])
    window = 0.1 * len(stage.steps)
    assert shares == pytest.approx(np.clip(1 - (np.arange(len(shares)) + 0.5) / window, 0, 1), abs=0.06)
    assert not shares[math.ceil(window) + 1 :].any()


def per_epoch(sizes, timeline, smoothing, first=0):
    unscored, step_sizes = np.zeros(sum(sizes)), timeline.step_sizes(range(first, timeline.max_steps))
    traversal = Traversal(cells_of(sizes), unscored, unscored, first + 1, step_sizes, timeline.epoch_steps, 0)
    return build_schedule_per_epoch(traversal, smoothing)


@settings(max_examples=300)
@given(st.lists(st.integers(4, 30), min_size=1, max_size=9), st.tuples(*[st.integers(1, 4)] * 3), st.data())
def test_no_row_comes_twice_in_an_epoch_even_where_a_step_takes_none(sizes, shape, data):
    (prompts, every, accumulation), steps = shape, data.draw(st.integers(1, 60))
    timeline = GenerationTimeline(steps, sum(sizes) // prompts * prompts, 1, 1, prompts, every, accumulation)
    first = data.draw(st.integers(0, steps - 1))
    schedule = per_epoch(sizes, timeline, data.draw(st.sampled_from([0, 0.3])), first)
    assert [step for stage in schedule.stages for step in stage.steps] == list(range(first, steps))
    epochs = {}
    for step in schedule.steps:
        generations = sum(number % every == 0 for number in timeline.batches(step))
        assert len(schedule.rows_at(step)) == generations * prompts
        epochs.setdefault(step // timeline.epoch_steps, []).extend(schedule.rows_at(step))
    assert all(len(set(rows)) == len(rows) for rows in epochs.values())


def test_per_epoch_smoothing_is_normal_noise_on_a_rows_place():
    """A row of the first of two cells ends in the second half with probability 2 · ∫ Φ(−x / 0.3) dx from 0 to ½."""
    slots = per_epoch([20_000, 20_000], Timeline(400, 40_000, 100, 1), 0.3).slots
    assert (slots[20_000:] < 20_000).mean() == pytest.approx(0.2275, abs=0.01)


def test_each_pass_has_a_new_order():
    slots = build_schedule(cells_of([20]), [5] * 8).slots
    assert sorted(slots[:20]) == sorted(slots[20:]) == list(range(20))
    assert slots[:20].tolist() != slots[20:].tolist()


def test_rows_left_out_come_from_any_cell():
    left_out = {
        min({*range(9)} - {*build_schedule(cells_of([3, 3, 3]), [4, 4], seed=seed).slots}) for seed in range(60)
    }
    assert left_out == set(range(9))
