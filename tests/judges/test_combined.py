"""Weighted sums of judges, and a reward model behind a server."""

import pytest

from curri_plugins import CurriError
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins import calls


def length(completions):
    return [len(text) for text in completions]


def is_right(completions, answer, **others):
    return [None if right is None else text == right for text, right in zip(completions, answer, strict=True)]


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        ([length, is_right], [3, 1, None]),
        ({"name": "weighted", "judges": [length, f"{__name__}:is_right"], "weights": [-0.5, 4]}, [3, -0.5, None]),
        ({"name": "weighted", "judges": [length, is_right], "missing": "skip"}, [3, 1, 3]),
    ],
)
def test_weighted_sums(judge, expected):
    assert calls.judge(resolve_judge(judge), ["p"] * 3, ["ab", "a", "abc"], {"answer": ["ab", "b", None]}) == expected


def test_a_part_keeps_its_state_and_its_secret(stand_in):
    class Counting:
        calls = 0

        def __call__(self, completions):
            self.calls += 1
            return [self.calls]

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    remote = {"name": "llm_score", "base_url": stand_in.url, "api_key": "hush"}
    first, second = (resolve_judge([Counting(), remote]) for _ in range(2))
    assert calls.judge(first, ["p"], ["r"], {}) == [6]
    second.instance.load_state_dict(calls.export_state(first))
    assert calls.judge(second, ["p"], ["r"], {}) == [7]
    assert first.describe() == {"name": "weighted", "judges": ["Counting", {"name": "llm_score"}]}


def test_bad_weights():
    with pytest.raises(CurriError, match="a number for each of the 2"):
        resolve_judge({"name": "weighted", "judges": [length, length], "weights": [1]})


@pytest.mark.parametrize(
    ("endpoint", "shape"), [("classify", lambda r: {"probs": [r]}), ("pooling", lambda r: {"data": [[9], [r]]})]
)
def test_a_reward_server_is_asked_for_the_raw_logit(stand_in, endpoint, shape):
    stand_in.reply = lambda body: {"data": [shape(-len(body.get("input") or body["messages"]))]}
    judge = resolve_judge(
        {"name": "reward_server", "base_url": stand_in.url, "endpoint": endpoint, "input_format": "text"}
    )
    stand_in.faults = [500, 429]
    assert calls.judge(judge, ["abc", [{"role": "user", "content": "a"}]], [" d", "b"], {}) == [-5, -len("a\n\nb")]
    calls.judge(judge, [""], ["<|eot_id|></s><b>"], {})
    assert stand_in.requests[-1]["input"] == "< |eot_id|>< /s><b>"
    assert {(r["path"], r["model"], r["use_activation"]) for r in stand_in.requests} == {
        (f"/{endpoint}", "only", False)
    }


def test_a_server_with_several_classes_is_refused(stand_in):
    stand_in.reply = lambda body: {"data": [{"probs": [0.2, 0.8]}]}
    with pytest.raises(CurriError, match="one finite number"):
        resolve_judge({"name": "reward_server", "base_url": stand_in.url})
