import math
import random

import pytest

from curri_plugins import Pair, Ranking, Source, testing
from curri_plugins.plugins.registry import catalogue
from tests import tiny

OPTIONS = {
    "column": {"column": "score_chosen"},
    "consensus": {"scoring_models": [(tiny.model(), tiny.tokenizer())] * 2, "samples": 2},
    "judge": {"judge": tiny.likes_a},
    "reward_spread": {"judge": tiny.likes_a},
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("prompt_scorer", "pair_scorer", "ordering", "reference_policy", "pair_sampler", "pair_picker")
        for name in catalogue().names(kind)
    ],
)
def test_built_ins_keep_their_contracts(kind, name):
    check = getattr(testing, f"check_{kind}")
    check({"name": name, **OPTIONS.get(name, {})})
    with pytest.raises(AssertionError):
        check(lambda *arguments, **columns: "nonsense")


def test_sound_judges_and_readers_pass_where_unsound_ones_fail():
    testing.check_judge(tiny.likes_a)
    with pytest.raises(AssertionError):
        testing.check_judge(lambda prompts, completions, **columns: tiny.likes_a(prompts, completions)[1:])
    testing.check_reader("pairs", [{"prompt": "p", "chosen": "c", "rejected": "r"}])
    with pytest.raises(AssertionError):
        testing.check_reader("pairs", [{"prompt": "p", "answer": "c"}])


class Undeclared:
    columns = ("prompt",)

    def __call__(self, rows, context):
        return [len(row["chosen"]) for row in rows]


class Forgetful:
    calls = 0

    def __call__(self, context):
        self.calls += 1
        return self.calls % 7 == 0


class Pickled(Forgetful):
    def state_dict(self):
        return {"calls": {self.calls}}

    def load_state_dict(self, state):
        (self.calls,) = state["calls"]


def reader(read, matches=lambda record: "q" in record):
    return type("Reader", (), {"matches": staticmethod(matches), "__call__": staticmethod(read)})


@pytest.mark.parametrize(
    ("check", "plugin", "reason"),
    [
        (testing.check_prompt_scorer, lambda rows, context: [1.0], "one number for each"),
        (testing.check_prompt_scorer, lambda rows, context: [math.nan] * len(rows), "NaN"),
        (testing.check_prompt_scorer, lambda rows, context: list(range(len(rows))), "depends on the batch"),
        (testing.check_pair_scorer, lambda rows, context: [random.random() for _ in rows], "chance"),
        (testing.check_pair_scorer, Undeclared, "reads the column 'chosen'"),
        (testing.check_ordering, lambda cells: cells[:4], "each of the cells"),
        (testing.check_ordering, lambda cells: [(k, m) for k in (1, 2, 3) for m in (1, 2, 3)], "each of the cells"),
        (testing.check_ordering, lambda cells: random.sample(cells, len(cells)), "another order each time"),
        (testing.check_reference_policy, lambda context: None, "weight from 0 to 1"),
        (testing.check_reference_policy, lambda context: 2, "weight from 0 to 1"),
        (testing.check_reference_policy, Forgetful, "when resumed"),
        (testing.check_reference_policy, Pickled, "must be JSON"),
        (testing.check_pair_sampler, lambda context: [Source(1, 0)], "two"),
        (testing.check_pair_sampler, lambda context: [Source(1, 0), Source(0, 0)], "not both 0"),
        (testing.check_pair_sampler, lambda context: [Source(1, 0), Source(1, random.random())], "global generator"),
        (testing.check_judge, lambda prompts, completions: [0.0], "one number for each"),
        (testing.check_judge, lambda prompts, completions: [1 / len(text) for text in completions], "ZeroDivision"),
        (testing.check_judge, lambda prompts, completions: [len(completions)] * len(completions), "on the batch"),
        (testing.check_judge, lambda prompts, completions: ["good"] * len(completions), "is a number"),
    ],
)
def test_each_check_catches_a_wrong_plugin(check, plugin, reason):
    with pytest.raises(AssertionError, match=reason):
        check(plugin)


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (reader(lambda records, context: [Pair("p", "c", "r")], matches=lambda record: True), "not its own"),
        (reader(lambda records, context: list(records)), "a Pair or a Ranking"),
        (reader(lambda records, context: []), "read nothing"),
        (reader(lambda records, context: [Ranking("p", [("a", math.nan)])]), "score nan"),
    ],
)
def test_the_reader_check_catches_a_wrong_reader(plugin, reason):
    with pytest.raises(AssertionError, match=reason):
        testing.check_reader(plugin, [{"q": 1}])


@pytest.mark.parametrize(
    ("check", "plugin", "message"),
    [
        (testing.check_pair_picker, lambda candidates, context: (0, 0), "two different indices"),
        (testing.check_pair_picker, lambda candidates, context: (0, 2), "below 2"),
        (testing.check_pair_picker, lambda candidates, context: (0, 1, 2.0), "weigh_loss"),
        (testing.check_pair_picker, lambda candidates, context: random.sample([0, 1], 2), "when resumed"),
        (testing.check_generator, lambda requests, context: [], "one Sample for each"),
        (testing.check_generator, lambda r, context: context.sample_locally(r[:1] * len(r)), "depends on the batch"),
    ],
)
def test_wrong_pickers_and_generators_are_caught(check, plugin, message):
    with pytest.raises(AssertionError, match=message):
        check(plugin)
