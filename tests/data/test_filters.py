import warnings

import pytest

from curri_plugins import CurriError, CurriWarning, load_preferences, testing
from curri_plugins.plugins.registry import catalogue
from tests import tiny

SCORED = [("p", "good", 9), ("p", "good", 9), ("p", " ", 8), ("p", "fair", 8.5), ("p", "a very long and poor one", 1)]
SCORED += [("q", "both", 1), ("q", "both", 5), ("q", "best", 7), ("q", "weak", 2)]
OPTIONS = {
    "leaked": {"eval_data": ["Hi"]},
    "score_gap": {"least": 1},
    "dropped_by_template": {"tokenizer": tiny.tokenizer()},
    **{name: {"tokenizer": tiny.tokenizer(), "max_length": 4} for name in ("truncated", "identical_when_truncated")},
}


def layouts():
    rows = [dict(zip(("prompt", "response", "score"), row, strict=True)) for row in SCORED]
    groups = [[row for row in rows if row["prompt"] == prompt] for prompt in "pq"]
    lists = [
        {"prompt": group[0]["prompt"], "responses": [{"text": r["response"], "score": r["score"]} for r in group]}
        for group in groups
    ]
    return rows, lists


def pairs(source, *filters, **options):
    with warnings.catch_warnings(action="ignore"):
        return [(row["chosen"], row["rejected"]) for row in load_preferences(source, filters=filters, **options)]


@pytest.mark.parametrize("name", catalogue().names("filter"))
def test_built_ins_keep_the_contract(name):
    testing.check_filter({"name": name, **OPTIONS.get(name, {})})


def test_a_filter_with_a_verdict_too_many_breaks_the_contract():
    with pytest.raises(AssertionError):
        testing.check_filter(lambda example: [None] * (len(example.responses) + 1))


@pytest.mark.parametrize("source", layouts(), ids=["rows", "lists"])
def test_filters_drop_responses_then_pairs_and_each_reason_is_counted(source):
    filters = ["length_gap", "duplicate", "empty", "contradiction", {"name": "score_gap", "least": 1}]
    with pytest.warns(CurriWarning) as caught:
        data = load_preferences(source, filters=filters)
    assert [(row["chosen"], row["rejected"], row["score_chosen"]) for row in data] == [("best", "weak", 7)]
    reasons = {"2 contradictions", "1 duplicates", "1 empty responses", "1 pairs too far apart in length"}
    assert set(str(caught[0].message).partition("Left out: ")[2].rstrip(".").split("; ")) == reasons | {
        "1 pairs with a gap in score below 1"
    }


@pytest.mark.parametrize("pairing", ["top", "list", "balanced"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_filter_that_drops_nothing_changes_nothing(pairing, chat):
    rows = [row | {"system": "s" * (n % 2), "topic": n} for n, row in enumerate(tiny.rankings(5))]
    options = {"pairs": pairing, "chat": chat, "keep": ["topic"]}
    unfiltered = list(load_preferences(rows, **options))
    assert list(load_preferences(rows, **options, filters=["cycle", {"name": "length_gap", "ratio": 99}])) == unfiltered


def test_a_function_will_do_and_sees_the_record():
    def foreign(example):
        return None if example.record["lang"] == "en" else "foreign rows"

    rows = [{"prompt": "p", "chosen": lang, "rejected": "x", "lang": lang} for lang in ("en", "de")]
    assert pairs(rows, foreign) == [("en", "x")]


def test_rip_keeps_prompts_whose_worst_response_is_good_long_and_close():
    # The medians are a score of 5, a length of 3 and a gap of 2.
    worst = [("aaa", 5, 2), ("bbbb", 4, 1), ("cc", 6, 1), ("ddddd", 7, 3), ("e", 1, 8)]
    rows = [{"prompt": text, "responses": ["best", text], "scores": [score + gap, score]} for text, score, gap in worst]
    assert pairs(rows, "rip") == [("best", "aaa")]
    assert pairs(rows, {"name": "rip", "most_gap": 3}) == [("best", "aaa"), ("best", "ddddd")]


def test_the_gap_in_length_may_be_a_ratio_or_a_number_of_characters():
    rows = [{"prompt": "p", "chosen": "a" * a, "rejected": "b" * b} for a, b in ((1, 3), (20, 10), (5, 5))]
    assert [len(chosen) for chosen, _ in pairs(rows, "length_gap")] == [20, 5]
    assert [len(chosen) for chosen, _ in pairs(rows, {"name": "length_gap", "most": 2})] == [1, 5]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (["duplicates"], "Did you mean 'duplicate'"),
        (["rip"], "needs scores, and row 0"),
        ([{"name": "score_gap", "least": 1}], "needs scores"),
        (["score_gap"], "least"),
        ([lambda example: True], "must return the reason"),
        ([lambda example: {7: "x"}], "must return the reason"),
        ([lambda example: "all rows"], "no usable pair.*1 all rows"),
    ],
)
def test_what_cannot_work_is_refused(filters, message):
    with pytest.raises(CurriError, match=message):
        load_preferences([{"prompt": "p", "chosen": "a", "rejected": "b"}], filters=filters)


def test_the_contract_check_catches_a_filter_that_remembers():
    class Remembering:
        seen = 0

        def __call__(self, example):
            self.seen += 1
            return "later rows" if self.seen > 4 else None

    with pytest.raises(AssertionError, match="second time"):
        testing.check_filter(Remembering)
