"""The scorers for data that comes without scores."""

import math
import statistics

import numpy as np
import pytest
from safetensors.numpy import load_file

from curri_plugins import CurriculumCallback, CurriError, CurriWarning, score_prompts
from curri_plugins.curriculum.scoring import open_scoring
from curri_plugins.plugins.resolve import resolve
from tests import tiny

DATA = tiny.pairs(8).remove_columns(["score_chosen", "score_rejected"])
FEW = {"samples": 4, "max_new_tokens": 5}


def pair_scores(folder, scorer):
    tiny.trainer(folder, CurriculumCallback("length", scorer), data=DATA, max_steps=1).train()
    return load_file(folder / "_curri" / "scores.safetensors")["pairs"]


def prompt_scores(**scorer):
    return list(
        score_prompts(DATA.select([0, 1]), tiny.model(), scorer | FEW, tokenizer=tiny.tokenizer())["prompt_complexity"]
    )


@pytest.mark.parametrize("signed", [False, True])
def test_a_judge_gives_the_gap_and_a_row_without_a_verdict_gets_the_median(tmp_path, signed):
    def judge(prompts, completions):
        assert not any("</s>" in text for text in completions)
        return [
            None if prompt.startswith("t0") else len(text) for prompt, text in zip(prompts, completions, strict=True)
        ]

    with pytest.warns(CurriWarning, match="could not score 1 of 8 rows"):
        found = pair_scores(tmp_path, {"name": "judge", "judge": judge, "signed": signed})
    gaps = np.array([len(row["chosen"]) - len(row["rejected"]) for row in DATA][1:])
    expected = gaps if signed else np.abs(gaps)
    assert gaps.min() < 0
    assert found.tolist() == [np.median(expected), *expected]


@pytest.mark.parametrize("per", ["token", "sequence"])
def test_the_reference_margin(tmp_path, per):
    def total(row, side):
        prompt, whole = (
            tiny.tokenizer()(text).input_ids for text in (row["prompt"], f"{row['prompt']}{row[side]}</s>")
        )
        values = tiny.plain_log_probs(model, prompt, whole[len(prompt) :])
        return float(values.mean() if per == "token" else values.sum())

    model = tiny.model()
    expected = [total(row, "chosen") - total(row, "rejected") for row in DATA]
    assert pair_scores(tmp_path, {"name": "reference_margin", "per": per}) == pytest.approx(expected, abs=1e-4)


def test_the_reward_spread_is_the_sample_deviation_of_the_rewards():
    rewards = []

    def judge(prompts, completions):
        rewards.extend(tiny.likes_a(prompts, completions))
        return rewards

    found = prompt_scores(name="reward_spread", judge=judge)
    assert found == pytest.approx([statistics.stdev(rewards[:4]), statistics.stdev(rewards[4:])])


def test_the_consensus_is_the_geometric_mean_of_each_models_spread():
    models = [(tiny.model(family, seed=3), tiny.tokenizer()) for family in ("gpt2", "llama")]
    alone = [
        prompt_scores(name="perplexity_spread", scoring_model=model, scoring_tokenizer=words) for model, words in models
    ]
    expected = [math.sqrt(first * second) for first, second in zip(*alone, strict=True)]
    assert prompt_scores(name="consensus", scoring_models=models) == pytest.approx(expected)
    with pytest.raises(CurriError, match="two or more"):
        prompt_scores(name="consensus", scoring_models=models[:1])


@pytest.mark.parametrize("scorer", ["score_gap", tiny.column("score_chosen")])
def test_whole_columns_score_as_single_rows_do(scorer):
    numbers = {"score_chosen": [0.3, 0.9, 1e-30, 5.0], "score_rejected": [0.1, 0.7, 0.0, 5.0]}
    as_text = {name: [*map(str, values)] for name, values in numbers.items()}
    scoring, plugin = open_scoring(None, None, 0, None, []), resolve("pair_scorer", scorer)
    whole, by_row = (scoring.score(plugin, tiny.pairs(4, **columns)).tolist() for columns in (numbers, as_text))
    assert whole == by_row == pytest.approx([0.2, 0.2, 1e-30, 0] if scorer == "score_gap" else numbers["score_chosen"])
    assert (whole[0] == whole[1]) == (scorer == "score_gap")
