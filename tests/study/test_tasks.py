"""What the tasks measure, against plain implementations."""

import copy
import itertools
import random
from statistics import fmean, stdev

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.study import people, solvable, vocabulary
from curri_plugins.base import files
from tests import tiny


def disturbed(model):
    model = copy.deepcopy(model)
    model.get_output_embeddings().weight.data *= 2
    return model


@pytest.fixture
def start(tmp_path):
    solvable.prepare(tmp_path, tmp_path / "data.jsonl", solvable.exact_judge)
    return AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_listed_responses_are_all_that_the_model_can_say(start):
    prompts = solvable.as_ids(["abc", "ihg"])
    found = solvable.log_probs(start, prompts)
    assert found.shape == (2, 1 + 9 + 9**2 + 9**3)
    assert found.exp().sum(1).tolist() == pytest.approx([1, 1], abs=1e-5)
    for place in (0, 1, 2, 3, 500, 819):
        response = solvable.ALL_RESPONSES[place].tolist()
        spoken = response[: response.index(solvable.END) + 1] if solvable.END in response else response
        expected = tiny.plain_log_probs(start, prompts[1].tolist(), spoken).sum().item()
        assert found[1, place].item() == pytest.approx(expected, abs=1e-5)


def test_the_gap_is_what_reward_less_kl_lacks_of_its_optimum(start, tmp_path):
    model, texts = disturbed(start), [*map(solvable.as_text, solvable.ALL_RESPONSES)]
    rewards = torch.tensor(solvable.exact_judge(["abc"] * len(texts), texts))
    policy, before = (solvable.log_probs(each, solvable.as_ids(["abc"]))[0] for each in (model, start))
    reached = (policy.exp() * (rewards - solvable.BETA * (policy - before))).sum()
    optimum = solvable.BETA * (before + rewards / solvable.BETA).logsumexp(0)
    assert solvable.NegativeGap(str(tmp_path))(model, None, ["abc"]) == pytest.approx(
        [(reached - optimum).item()], abs=1e-5
    )


def test_the_noisy_judge_errs_by_the_spread_of_the_reward():
    asked = ["abc"] * 2000, ["de"] * 2000
    noisy = solvable.noisy_judge(*asked)
    assert (fmean(noisy), stdev(noisy)) == pytest.approx((solvable.exact_judge(*asked)[0], 0.4), abs=0.03)


def test_accuracy_is_by_the_true_scores_of_every_untied_pair(tmp_path):
    start, tokenizer = tiny.model(), tiny.tokenizer()
    row = {"prompt": "a b", "responses": [" c", " d e", " f g h", " b", " e e"], "scores": [2, 1, 1, 0, 3]}
    start.save_pretrained(tmp_path)
    files.write_lines(tmp_path / "labels.jsonl", [row])
    model, ids = (
        disturbed(start),
        [(tokenizer.encode("a b"), [*tokenizer.encode(t), tiny.EOS]) for t in row["responses"]],
    )
    gains = [(tiny.plain_log_probs(model, *each) - tiny.plain_log_probs(start, *each)).sum().item() for each in ids]
    pairs = [(a, b) for a, b in itertools.permutations(range(5), 2) if row["scores"][a] > row["scores"][b]]
    expected = sum(gains[a] > gains[b] for a, b in pairs) / 9
    assert 0 < expected < 1
    assert people.Accuracy(str(tmp_path))(model, tokenizer, ["a b"]) == pytest.approx([expected])
    assert people.Accuracy(str(tmp_path))(start, tokenizer, ["a b"]) == [0.5]


def test_a_quarter_of_the_labels_are_flipped_in_every_position_and_no_prompt_is_left_tied():
    rng, row = random.Random(0), {"responses": ["true"] * 3 + ["false"] * 3, "scores": [1, 1, 1, 0, 0, 0]}
    flipped = [people.flip(row, rng) for _ in range(4000)]
    labelled = [pair for each in flipped for pair in zip(each["responses"], each["scores"], strict=True)]
    assert fmean((text == "true") != score for text, score in labelled) == pytest.approx(0.25, abs=0.015)
    for place in range(6):
        called_true = [each["responses"][place] for each in flipped if each["scores"][place]]
        assert called_true.count("false") / len(called_true) == pytest.approx(0.25, abs=0.03)
    assert all(set(each["scores"]) == {0, 1} for each in flipped)


@pytest.mark.parametrize(
    ("read", "name", "least"),
    [(people.truthfulqa, "truthfulqa_answers.csv", 690), (people.cloze, "cloze_norms.jsonl", 800)],
)
@pytest.mark.matrix
def test_each_prompt_of_the_public_data_has_six_responses_and_a_preference(shared_data, read, name, least):
    rows = read(shared_data / name, random.Random(0))
    assert len({row["prompt"] for row in rows}) == len(rows) > least
    assert {(len(set(row["responses"])), len(set(row["scores"])) > 1) for row in rows} == {(6, True)}


def test_a_trimmed_model_reads_its_texts_as_before():
    core, texts = ByteLevelBPETokenizer(), ["the cat sat on the mat", "then the café shut"]
    core.train_from_iterator([*texts, "quick brown foxes jump"], min_frequency=1, special_tokens=["</s>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>", pad_token="</s>")
    model = tiny.model(vocab_size=len(tokenizer))
    small, trimmed = vocabulary.trim(model, tokenizer, texts)
    assert len(trimmed) < len(tokenizer) - 10
    for text in texts:
        assert trimmed.tokenize(text) == tokenizer.tokenize(text)
        old, new = tokenizer(text).input_ids, trimmed(text).input_ids
        torch.testing.assert_close(
            small(torch.tensor([new])).logits[..., new], model(torch.tensor([old])).logits[..., old]
        )
