"""How a judge's arguments are matched, and whether it sees the reasoning."""

from pathlib import Path

import pytest
from trl.rewards import think_format_reward

from curri_plugins import CurriError, online_dataset
from curri_plugins.judges.llm import LLMCompare, LLMScore
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.judges.reward_model import RewardModel
from curri_plugins.judges.reward_server import RewardServer
from curri_plugins.plugins import calls

VERL = Path(__file__).parents[1] / "data" / "samples" / "ground_truth.jsonl"
THOUGHT = "<think>Hm.</think>b"


def rewards(judge, *texts):
    completions = [calls.Completion(text, [1]) for text in texts]
    return calls.judge_groups(resolve_judge(judge), [online_dataset(VERL)[0]], [completions], {})[0]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str == ground_truth)


def openrlhf(queries, prompts, labels=None):
    return [float(prompt == "b") for prompt in prompts]


def swapped(completion, prompt):
    return [float(text == "b") for text in completion]


@pytest.mark.parametrize(
    ("judge", "missing"), [(compute_score, "solution_str"), (openrlhf, "queries"), (swapped, "completion")]
)
def test_another_form_gets_an_error_that_shows_trls(judge, missing):
    with pytest.raises(CurriError, match=rf"'{missing}'.*f\(prompts, completions, \*\*columns\).*ground_truth"):
        rewards(judge, "a", "b")


@pytest.mark.parametrize(
    "judge",
    [
        lambda ground_truth, completions: [
            text == truth for text, truth in zip(completions, ground_truth, strict=True)
        ],
        lambda completions, prompts: [text == "b" for text in completions],
        lambda p, c, **columns: [text == "b" for text in c],
        lambda first, second, /: [text == "b" for text in second],
        lambda *texts: [text == "b" for text in texts[1]],
        "exact_match",
    ],
)
def test_arguments_go_by_name_unless_the_judge_takes_the_two_texts_in_order(judge):
    assert rewards(judge, "a", "b") == [0, 1]


def test_a_function_sees_the_whole_completion():
    def has_tags(completions, **columns):  # A wrapper, which TRL's own name does not give away.
        return think_format_reward(completions)

    chats = [[{"role": "assistant", "content": text}] for text in (THOUGHT, "b")]
    assert rewards(think_format_reward, *chats) == rewards(has_tags, *chats) == [1, 0]
    assert rewards([has_tags, "exact_match"], *chats) == [2, 1]
    assert rewards(lambda completion_answers: map(len, completion_answers), THOUGHT) == [1]


@pytest.mark.parametrize("kind", [RewardModel, RewardServer, LLMScore, LLMCompare])
def test_a_model_sees_only_the_answer(kind, monkeypatch):
    monkeypatch.setattr(kind, "__call__", lambda self, completions: map(len, completions))
    assert rewards(object.__new__(kind), THOUGHT) == [1]
