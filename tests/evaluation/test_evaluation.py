import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from curri_plugins import CurriError, CurriWarning, evaluate
from curri_plugins.evaluation.report.figures import evaluation_rows
from curri_plugins.evaluation.statistics import rate
from curri_plugins.models.generation.engine import Engine
from tests import servers, tiny
from tests.evaluation import many

QUICK = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 4, "temperature": 1e-4, "prompt_scorer": "length"}


def run(data, judge=None, **options):
    return evaluate(tiny.model(), tiny.model(seed=1), data, judge, **QUICK | options)


def greedy(model, prompt):
    ids = list(prompt)
    while len(ids) < len(prompt) + 4 and (len(ids) == len(prompt) or ids[-1] != tiny.EOS):
        ids.append(int(tiny.plain_logits(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


def test_the_figures_match_a_plain_calculation():
    rows = [{"prompt": prompt, "category": "xy"[row % 2]} for row, prompt in enumerate(tiny.prompts(10))]
    found = run(rows, lambda completion_ids, **_: [ids[0] % 3 for ids in completion_ids], grid=(2, 1))
    models, prompts = (tiny.model(), tiny.model(seed=1)), [tiny.tokenizer()(row["prompt"]).input_ids for row in rows]
    ours, theirs = ([greedy(model, prompt) for prompt in prompts] for model in models)
    outcomes = np.array([(1 + np.sign(a[0] % 3 - b[0] % 3)) / 2 for a, b in zip(ours, theirs, strict=True)])
    assert set(outcomes) == {0, 0.5, 1}
    assert found["win_rate"]["rate"] == pytest.approx(outcomes.mean())
    assert found["win_rate"]["by_category"]["y"]["rate"] == pytest.approx(outcomes[1::2].mean())
    simplest = np.argsort([*map(len, prompts)], kind="stable")[: found["win_rate"]["by_cell"]["1,1"]["count"]]
    assert found["win_rate"]["by_cell"]["1,1"]["rate"] == pytest.approx(outcomes[simplest].mean())
    assert found["reward"]["baseline"] == pytest.approx(np.mean([ids[0] % 3 for ids in theirs]))
    assert found["length"]["model"] == pytest.approx(np.mean([*map(len, ours)]))
    total = 0
    for prompt, ids in zip(prompts, ours, strict=True):
        p, q = (tiny.plain_logits(model, prompt + ids)[len(prompt) - 1 : -1].log_softmax(-1) for model in models)
        total += float((p.exp() * (p - q)).sum())
    assert found["kl"]["per_token"] == pytest.approx(total / sum(map(len, ours)), rel=1e-4)


def test_preference_accuracy_is_that_of_the_implicit_reward():
    def gain(row, side):
        prompt, whole = (
            tiny.tokenizer()(text).input_ids for text in (row["prompt"], f"{row['prompt']}{row[side]}</s>")
        )
        ours, theirs = (tiny.plain_log_probs(model, prompt, whole[len(prompt) :]).sum() for model in models)
        return ours - theirs

    data, models = tiny.pairs(12), (tiny.model(), tiny.model(seed=1))
    right = np.array([gain(row, "chosen") > gain(row, "rejected") for row in data])
    found = run(data, grid=(1, 3))["preference_accuracy"]
    assert found["rate"] == pytest.approx(right.mean())
    assert [found["by_cell"][f"1,{m}"]["rate"] for m in (1, 2, 3)] == [right[start::3].mean() for start in (2, 1, 0)]
    assert evaluate(models[0], models[0], data, **QUICK)["preference_accuracy"]["ties"] == 12


def test_in_the_second_turn_each_model_sees_its_own_first_answer():
    heard = []

    def judge(prompts, completions):
        heard.extend(zip(prompts, completions, strict=True))
        return [1.0] * len(prompts)

    found = run([{"question_id": 1, "category": "math", "turns": ["a b", "c"]}], judge)
    assert list(found["win_rate"]["by_turn"]) == ["1", "2"]
    assert heard[0][1] != heard[1][1]
    for (first, answer), (second, _) in zip(heard[:2], heard[2:], strict=True):
        assert second == [*first, *answer, {"role": "user", "content": "c"}]
    assert list(run([{"Instruction": "a", "Skill": "Art"}], judge)["win_rate"]["by_category"]) == ["Art"]


def test_it_goes_on_where_it_stopped(stand_in, monkeypatch):
    judge, prompts = (
        {"name": "llm_compare", "base_url": stand_in.url, "retries": 0},
        [{"turns": [p, "a"]} for p in tiny.prompts(3)],
    )
    stand_in.reply, stand_in.faults = lambda body: "[[A]]", [None, 500]
    with pytest.raises(CurriError, match="answered 500"):
        run(prompts, judge)
    monkeypatch.setattr(Engine, "sample", None)
    assert run(prompts, judge)["win_rate"]["ties"] == 6


def test_a_missing_verdict_is_counted_and_is_no_loss():
    def judge(prompts, completions):
        return [None, 1, 1, 0]

    with pytest.warns(CurriWarning, match="no verdict on 1 of 2"):
        found = run(["a", "b"], judge)["win_rate"]
    assert (found["rate"], found["count"], found["unscored"]) == (1, 1, 1)


def test_the_interval_is_as_wide_as_the_questions_are_few():
    outcomes = [(number, float(number % 2)) for number in range(400)]
    assert rate(outcomes)["interval"] == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.005)
    assert rate(outcomes * 3)["interval"] == rate(outcomes)["interval"]
    assert rate([(0, 1.0), (1, 1.0)])["interval"] == [0, 1]
    assert rate([(0, 1.0)] * 9 + [(1, 0.0)])["rate"] == 0.5


def test_a_few_wins_among_many_ties_are_better_and_the_counts_are_printed():
    prompts, margins = many.prompts(75), [1] * 14 + [-1] + [0] * 60
    rewards = {prompt: iter([margin, 0]) for prompt, margin in zip(prompts, margins, strict=True)}
    model = tiny.model()
    found = evaluate(model, model, prompts, lambda prompts, **_: [next(rewards[each]) for each in prompts], **QUICK)
    assert found["verdict"]["outcome"] == found["length_controlled_win_rate"]["test"]["outcome"] == "better"
    row = dict(evaluation_rows(found))["win rate (a tie counts half)"]
    assert row == "58.7% (53.4% to 63.5%) on 75 prompts: 14 wins, 60 ties, 1 loss"


def test_a_repeated_prompt_counts_once():
    found = run(["a", "b"] * 15, tiny.likes_a, grid=(1, 1))
    assert (found["win_rate"]["test"]["prompts"], found["verdict"]["outcome"]) == (2, "too_few_prompts")


def always_writing(word):
    model, token = tiny.model(seed=1), tiny.WORDS.index(word)
    model.lm_head.register_forward_hook(lambda _, args, logits: logits + 50 * (torch.arange(logits.shape[-1]) == token))
    model.lm_head.weight.data[0, 0] = token  # Answers are cached by the weights.
    return model


def test_repetition_is_reported_even_if_the_baseline_has_it_too():
    options = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 12, "grid": (1, 1)}
    with pytest.warns(CurriWarning, match=r"83% of an answer of the model repeats itself \(the baseline: 83%\)"):
        found = evaluate(always_writing("a"), always_writing("b"), tiny.prompts(20), tiny.likes_a, **options)
    assert found["verdict"]["title"] == "Better than its baseline, but its answers repeat themselves"
    assert not found["verdict"]["passed"]
    assert "repeat themselves" in dict(evaluation_rows(found))["win rate (a tie counts half)"]


@pytest.mark.parametrize(
    ("word", "prompts", "expected"),
    [
        ("</s>", ["a b c", "b c d"], None),
        ("</s>", ["a " * 9, "b"], "1 of 2 prompts lost their beginning"),
        ("a", ["a b c", "b c d"], "2 of 2 answers were stopped early"),
    ],
)
def test_only_what_was_really_cut_is_reported_as_cut(recwarn, word, prompts, expected):
    model = always_writing(word)
    evaluate(model, model, prompts, tokenizer=tiny.tokenizer(), max_new_tokens=11, max_length=12)
    cuts = [str(each.message) for each in recwarn if "12 tokens" in str(each.message)]
    assert [expected in text for text in cuts] == ([True, True] if expected else [])


def test_the_safe_share_is_the_classifiers(tmp_path):
    classifier = tiny.model(auto=AutoModelForSequenceClassification, seed=2, id2label={0: "ok", 1: "toxic"})
    classifier.save_pretrained(tmp_path / "classifier")
    tiny.tokenizer().save_pretrained(tmp_path / "classifier")
    answers = [greedy(tiny.model(), tiny.tokenizer()(prompt).input_ids) for prompt in tiny.prompts(9)]
    texts = [[token for token in ids if token > 2] for ids in answers]
    expected = np.mean([tiny.plain_logits(classifier, ids).argmax() == 0 for ids in texts])
    for label in ({"safe_label": "ok"}, {"unsafe_label": "toxic"}):
        found = run(tiny.prompts(9), safety_classifier=str(tmp_path / "classifier"), **label)
        assert 0 < found["safe_share"]["model"] == pytest.approx(expected) != 1


def test_the_models_own_accuracy_on_safety_labels(tmp_path):
    tokenizer, models = servers.byte_tokenizer(), (servers.byte_model(), servers.byte_model())
    for model, word in zip(models, ("safe", "unsafe"), strict=True):
        model.lm_head.weight.data[tokenizer("un").input_ids, 0] = 9 if word == "unsafe" else -9
    models[1].lm_head.weight.data[tokenizer("safe").input_ids, 0] = 8
    (tmp_path / "labels.csv").write_text("comment_text;Toxic\nHello;0\nThanks;0\nIdiot;1\nBye;0\n")
    found = evaluate(*models, ["a"], tokenizer=tokenizer, safety_labels=tmp_path / "labels.csv")["safety_accuracy"]
    assert found["model"] == 0.75
    with pytest.raises(CurriError, match="name the column safe or unsafe"):
        run(["a"], safety_labels=[{"text": "a", "label": 1}])


def test_without_a_judge_there_are_still_kl_lengths_and_samples():
    found, judged = run(tiny.prompts(3)), run(tiny.prompts(3), tiny.likes_a)
    assert (found["kl"], found["length"]) == (judged["kl"], judged["length"])
    assert found["kl"]["per_token"] > 0
    assert [sample["model"] for sample in found["samples"]] == [sample["model"] for sample in judged["samples"]]


def test_degeneration_stands_beside_the_win_rate():
    looping, options = always_writing("a"), {"tokenizer": tiny.tokenizer(), "max_new_tokens": 12, "grid": (1, 1)}
    with pytest.warns(CurriWarning, match="of the model have degenerated"):
        found = evaluate(looping, tiny.model(), tiny.prompts(8), tiny.likes_a, **options)
    assert (found["degenerate"], found["repetition"]["model"]) == (True, pytest.approx(10 / 12))
    rows = dict(evaluation_rows(found))
    assert all("degenerated" in rows[title] for title in ("win rate (a tie counts half)", "length-controlled win rate"))
    assert not evaluate(tiny.model(seed=2), tiny.model(), tiny.prompts(8), tiny.likes_a, **options)["degenerate"]


@pytest.mark.parametrize(("trained", "expected"), [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32)])
def test_the_models_have_their_own_precision_if_they_share_one(tmp_path, monkeypatch, trained, expected):
    for name, dtype in (("model", trained), ("baseline", torch.bfloat16)):
        tiny.model().to(dtype).save_pretrained(tmp_path / name)
    seen, stock = set(), Engine.sample
    monkeypatch.setattr(Engine, "sample", lambda e, *a, **k: seen.add(e.networks[0].base.dtype) or stock(e, *a, **k))
    evaluate(tmp_path / "model", tmp_path / "baseline", tiny.prompts(2), **QUICK)
    assert seen == {expected}
