"""What the tasks measure, against plain implementations."""

import copy
import json

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from benchmarks.study import generation, preferences, pretrained, remedies, solvable, training, vocabulary
from benchmarks.study.__main__ import main
from benchmarks.study.arms import POOLED
from benchmarks.study.results import Results
from benchmarks.study.settings import Generation, Preferences, Solvable
from curri_plugins import testing
from tests import tiny

SMALL = Solvable(prompts=8, batch_size=4, held_out_prompts=2, rounds=1)


def log_prob(model, prompt, response):
    log_probs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(response)), response].sum().item()


def disturbed(model):
    model = copy.deepcopy(model)
    model.get_output_embeddings().weight.data *= 2
    return model


def test_the_listed_responses_are_all_that_the_model_can_say():
    game = solvable.Game(SMALL, 0)
    prompt = game.prompts["test"][1].tolist()
    found = game.log_probs(game.start, game.prompts["test"])
    assert found.shape == (2, 1 + 9 + 9**2 + 9**3)
    assert found.exp().sum(1).tolist() == pytest.approx([1, 1], abs=1e-5)
    for place in (0, 1, 2, 3, 500, 819):
        response = game.responses[place].tolist()
        spoken = response[: response.index(solvable.END) + 1] if solvable.END in response else response
        assert found[1, place].item() == pytest.approx(log_prob(game.start, prompt, spoken), abs=1e-5)


def test_the_gap_is_beta_times_the_kl_to_the_optimum():
    game = solvable.Game(SMALL, 0)
    model, prompts, texts = disturbed(game.start), game.prompts["test"], [*map(solvable.as_text, game.responses)]
    rewards = torch.tensor([game.judge([solvable.as_text(prompt)] * len(texts), texts) for prompt in prompts])
    policy = game.log_probs(model, prompts)
    optimum = (game.log_probs(game.start, prompts) + rewards / SMALL.beta).log_softmax(1)
    expected = SMALL.beta * (policy.exp() * (policy - optimum)).sum(1).mean().item()
    assert game.measure(model, "test", False)["gap"] == pytest.approx(expected, abs=1e-5)


def test_the_model_is_trained_on_listed_responses():
    problem, seen = solvable.build(SMALL, 0), set()
    problem.start.register_forward_pre_hook(
        lambda model, args, kwargs: seen.update(
            map(tuple, kwargs["input_ids"].tolist()) if kwargs.get("input_ids") is not None else ()
        ),
        with_kwargs=True,
    )
    training.run(POOLED, problem, SMALL, 1e-3, 0, ["validation"])
    stored = {row["prompt"] + text.ljust(3, ".") for row in problem.rankings() for text in row["responses"]}
    assert len(seen) > 8
    assert {"".join(solvable.TOKENS[token] for token in ids) for ids in seen} <= stored


@pytest.fixture
def folders(tmp_path):
    judge = tiny.model(auto=AutoModelForSequenceClassification, num_labels=2)
    for name, model in (("model", tiny.model()), ("judge", judge)):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
    return str(tmp_path / "model"), str(tmp_path / "judge")


def test_kl_and_perplexity_are_those_of_one_response_at_a_time(folders):
    (start, tokenizer), settings = pretrained.load(folders[0], "float32"), Generation(response_tokens=1)
    model, prompts, texts = disturbed(start), ["a", "b c d"], [" e f g", " h"]
    ids = [[tokenizer(text).input_ids for text in pair] for pair in zip(prompts, texts, strict=True)]
    responses = pretrained.sample(model, tokenizer, prompts, settings, 1.0, start)
    for (prompt, _), response in zip(ids, responses, strict=True):
        ours, theirs = (each(torch.tensor([prompt])).logits[0, -1].log_softmax(-1) for each in (model, start))
        assert response.kl == pytest.approx((ours.exp() * (ours - theirs)).sum().item(), abs=1e-5)
    expected = torch.tensor(-sum(log_prob(start, *pair) for pair in ids) / 4).exp().item()
    assert pretrained.perplexity(folders[0], prompts, texts, settings) == pytest.approx(expected, rel=1e-4)


def test_diversity_falls_with_repetition():
    assert generation.distinct_bigrams(["a b c", "A b d"]) == 3 / 4


def test_no_prompt_is_in_two_splits():
    splits = generation.split_prompts(Generation()).values()
    assert len(set().union(*splits)) == sum(map(len, splits)) > 200


def test_no_conversation_tree_is_in_two_splits(shared_data):
    splits = preferences.split_rankings(Preferences(data=str(shared_data / "oasst1_messages.jsonl")))
    trees = [{row["message_tree_id"] for row in rows} for rows in splits.values()]
    assert len(set().union(*trees)) == sum(map(len, trees)) < sum(map(len, splits.values()))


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


def test_the_remedies_keep_the_contracts():
    testing.check_prompt_scorer(remedies.LogSpread(3, 4))
    testing.check_pair_scorer(remedies.Replay())
    testing.check_pair_sampler(remedies.MixedBestWorst(4))


def test_the_command_takes_another_model_data_and_judge(folders, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.prompts(8)))
    (tmp_path / "ranked.jsonl").write_text("\n".join(map(json.dumps, tiny.rankings(12))))
    common = ["--model", folders[0], "--judge", folders[1], "--results", str(tmp_path), "--set", "seeds=1"]
    common += ["learning_rates=[0.01]", "batch_size=2", "accumulation_steps=1", "prompt_tokens=12", "response_tokens=3"]
    sizes = ["prompts=4", "held_out_prompts=2", "rounds=1", f"fluency_model={folders[0]}"]
    prompts, ranked = (str(tmp_path / name) for name in ("prompts.txt", "ranked.jsonl"))
    assert main(["--tasks", "generation", "--arms", "mix_p", "--prompts", prompts, *common, *sizes]) == 0
    whole = ["trim_vocabulary=false", "complexity_tokens=3"]
    assert main(["--tasks", "preferences", "--arms", "dpo", "--rankings", ranked, *common, *whole]) == 0
    for task in ("generation", "preferences"):
        measured = Results(tmp_path, task).records[-1]["test"]
        assert measured["kl"] > 0
        assert f"{measured['win_rate']:.1%}" in (tmp_path / "evidence.md").read_text().split(f"<!-- {task} -->")[1]
