"""What a run says when its rewards give the loss nothing to learn from."""

import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from curri_plugins import RowResult, migrations
from curri_plugins.base.errors import HealthWarning
from curri_plugins.training.features.rewards import UNKNOWN_ROW, RewardRecord
from curri_plugins.training.log import RunLog


def group(*rewards, **fields):
    return RowResult(UNKNOWN_ROW, None, None, rewards, **fields)


MASKED = group(0, 1, has_signal=False, is_masked=True)
FORMAT_ONLY = group(1, 1, rewards_by_function={"formatted": [1, 1], "accuracy": [0, 0]})


@pytest.fixture
def record(tmp_path):
    log = RunLog(SimpleNamespace(should_save=True), tmp_path)
    run = SimpleNamespace(log=log, config=SimpleNamespace(online=None), timeline=SimpleNamespace(max_steps=10))
    yield RewardRecord(run)
    log.close()


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([group()], "every reward was None or not finite, .* Check that reward_funcs"),
        ([group(math.inf, -math.inf)], "every reward was None or not finite"),
        ([group(), group(1)], "at most one reward of a prompt was a finite number"),
        ([MASKED], "every completion was truncated, .* set mask_truncated_completions=False"),
        ([group(0, 0, has_signal=False, is_masked=True)], "every completion was truncated"),
        ([MASKED, group(0, 0), MASKED], "in 2 of 3 cases, every completion was truncated"),
        ([group(2, 2)], "had the same reward, .* Every reward so far was 2, so check"),
        ([FORMAT_ONLY], "'accuracy' never returned anything but 0"),
        ([group(0, 0), group(1, 1)], "had the same reward, .* Look at some responses"),
    ],
)
def test_it_says_in_two_sentences_why_there_was_no_signal(record, results, message):
    assert record.why_no_signal is None
    record.add(0, results)
    assert re.search(message, record.why_no_signal)
    assert re.fullmatch(r"[A-Z][^.]+\. [^.]+\.", record.why_no_signal)
    record.add(1, [group(0, 1), *results])
    assert record.why_no_signal is None


@pytest.mark.parametrize(
    ("before", "tied", "advice"),
    [
        ([group(0, 0), group(0, 1)] * 10, [group(0, 0)], "fallen from 0.25 to 0, .* lower learning_rate"),
        ([group(0, 1)] * 20, [group(1, 1)], "That reward is 1, the best so far"),
        ([group(0, 1)] * 20, [group(0, 0), group(0, 0), group(1, 1)], "Look at some responses"),
        ([*[group(0, 0)] * 47, group(0, 1)] * 2, [group(0, 0)], "Look at some responses"),
        ([group(0, 1)], [group(0, 0)], "Look at some responses"),
        ([group(0, 1)] * 20, [FORMAT_ONLY], "'accuracy' never returned anything but 0"),
    ],
    ids=["collapsed", "mastered", "mastered or out of reach", "sparse", "a lucky start", "only the format is learnt"],
)
def test_a_long_tie_gets_the_diagnosis_that_the_rewards_support(record, before, tied, advice):
    record.add(0, before)
    with pytest.warns(HealthWarning, match=advice):
        record.add(1, tied * 128)
    assert record.has_warned


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"span": [0.0, 0.0], "has_signal": False, "ties": [9, 0.0]}, "Every reward so far was 0"),
        ({"span": [-math.inf, 1.0], "has_signal": True, "ties": [2, -math.inf]}, None),
    ],
)
def test_the_record_of_format_3_carries_over(record, tmp_path, stored, message):
    for name, content in record.checkpoint_files().items():
        (tmp_path / name).write_bytes(content)
    path = Path(__file__).parents[1] / "fixtures/v3/runs/rounds/checkpoint-2/curri/state.json"
    state = migrations.checkpoint_state(json.loads(path.read_text()) | {"rewards": stored | {"warned": True}})
    record.restore(json.loads(json.dumps(state["rewards"], allow_nan=False)), tmp_path)
    assert record.has_warned
    assert message in record.why_no_signal if message else record.why_no_signal is None
