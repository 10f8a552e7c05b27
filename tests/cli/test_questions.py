"""The commands on files of questions with answers."""

import argparse
import json
import random
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from curri_plugins import CurriError, CurriWarning, OnlineSamplingCallback, compare
from curri_plugins.cli.main import build_parser, main
from curri_plugins.recipes import config, defaults
from curri_plugins.recipes.settle import settle
from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "integration_examples" / "questions.csv"
SAMPLES = Path(__file__).parents[1] / "data" / "samples"
TRAIN = ("train", "--model_name_or_path", "model", "--output_dir", "out")


def save_model(words, **special):
    """Replace `model` by one that knows these words, and so sometimes gives a right answer."""
    words = [*tiny.WORDS[:5], *words]
    tiny.model(vocab_size=len(words), initializer_range=0.05).save_pretrained("model")
    tiny.tokenizer(words, **special).save_pretrained("model")
    return words


def write(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data.jsonl"


def settled(data, *flags):
    """Return what `curri train` would build its trainer from."""
    argv = [*TRAIN, "--dataset_name", str(data), *flags]
    options, others = build_parser().parse_known_args(argv)
    options = argparse.Namespace(**vars(options), argv=argv, others=others)
    settings = config.read_config(options)
    config.take_ours(options, settings)
    recipe = config.Recipe.parse(config.parser_for(defaults.trl_defaults(options) | settings, others)[0], options)
    return settle(recipe, (), None)


def judge_of(run):
    return next(each.judge.name for each in run.callbacks if isinstance(each, OnlineSamplingCallback))


@pytest.mark.slow
def test_the_example_file_trains_and_evaluates_with_no_settings(curri, capsys):
    save_model(map(str, range(2, 13)))
    assert main([*TRAIN, "--dataset_name", str(EXAMPLE), "--max_steps", "2"]) == 0
    printed = capsys.readouterr().out
    assert "Judge: numeric, chosen from the answers in 'Answer'." in printed
    assert "gets the reward 1." in printed
    assert "The prompts get the model's chat template" in printed
    assert "Held-out reward on 24 prompts" in printed
    found = curri("evaluate", "out")
    assert (found["judge"], found["win_rate"]["count"]) == ({"name": "numeric"}, 24)
    assert found["samples"][0]["prompt"][0]["role"] == "user"
    Path("prompts.txt").write_text("No answer\n")
    assert "judge" not in curri("evaluate", "out", "prompts.txt", "--max_new_tokens", 2)


@pytest.mark.parametrize("flags", [(), ("--resample_every", "epoch")])
def test_a_chosen_judge_gives_the_same_run_as_a_named_one(curri, flags):
    chosen, named = (settled(EXAMPLE, *flags, *judge) for judge in ((), ("--judge", "numeric")))
    assert chosen.trl_settings == named.trl_settings
    assert chosen.trl_settings["num_train_epochs"] == (3 if flags else 8)
    assert (chosen.training.to_list(), len(chosen.evaluation)) == (named.training.to_list(), 24)
    assert [*map(type, chosen.callbacks)] == [*map(type, named.callbacks)]


@pytest.mark.parametrize(
    ("name", "judge", "is_chat"),
    [
        ("worked_answer.jsonl", "numeric", True),
        ("options.jsonl", "multiple_choice", True),
        ("ground_truth.jsonl", "exact_match", True),
        ("templated_prompt.jsonl", "numeric", False),
    ],
)
def test_each_layout_gets_its_judge_and_the_template_once(curri, name, judge, is_chat):
    run = settled(SAMPLES / name)
    assert (judge_of(run), isinstance(run.training[0]["prompt"], list)) == (judge, is_chat)


def test_the_template_is_the_default_only_for_an_answer_judge(curri):
    def is_chat(*flags):
        return isinstance(settled(SAMPLES / "worked_answer.jsonl", *flags).training[0]["prompt"], list)

    Path("plain.yaml").write_text("chat: false")
    assert is_chat("--judge", "[numeric, 'tests.tiny:likes_a']")
    assert not is_chat("--no_chat")
    assert not is_chat("--config", "plain.yaml")
    assert not is_chat("--judge", "tests.tiny:likes_a")
    with pytest.raises(CurriError, match="--no_chat has no effect"):
        settled(write([{"prompt": [{"role": "user", "content": "a"}], "answer": 1}]), "--no_chat")
    shutil.rmtree("model")
    save_model([], chat_template=None)
    assert not is_chat()


def test_rows_that_cannot_be_checked_are_counted_and_left_out(curri):
    data = write({"question": f"t{n}", "answer": answer} for n, answer in enumerate([1, None, 2, "many", 3]))
    with pytest.warns(CurriWarning) as caught:
        assert list(settled(data).training["answer"]) == [1, 2, 3]
    missing, unparsable = (str(each.message) for each in caught if "They are left out" in str(each.message))
    assert "1 of the 5 rows: question without an answer, as at data.jsonl, line 2" in missing
    assert "line 4 (the answer is 'many')" in unparsable
    with pytest.raises(CurriError, match="cannot parse any answer"):
        settled(SAMPLES / "ground_truth.jsonl", "--judge", "numeric")


def test_plan_and_compare_say_what_to_do(curri):
    assert "nothing to plan ahead" in curri("plan", EXAMPLE, status=2)
    base = {"model_name_or_path": "model", "dataset_name": str(EXAMPLE), "output_dir": "out"}
    with pytest.raises(CurriError, match="Add `judge: numeric` to the config"):
        compare(base, dry_run=True)
    assert compare(base | {"judge": "numeric"}, dry_run=True)["prompts"]["test"] == 24


@pytest.mark.parametrize("flags", [(), ("--no_chat",)])
@pytest.mark.slow
def test_a_run_resumes_with_its_judge_and_its_format(curri, flags):
    save_model("AB")
    data = write({"question": "A " * n + "B", "choices": ["x", "y"], "answer": n % 2} for n in range(1, 9))
    train = [*TRAIN, "--dataset_name", data, "--max_steps", 2, "--save_steps", 1, "--learning_rate", 0.01]
    train += ["--max_new_tokens", 2, "--test_size", 0.25, "--no_health"]
    curri(*train, *flags)
    unbroken = tiny.weights(AutoModelForCausalLM.from_pretrained("out"))
    assert not tiny.same(unbroken, tiny.weights(AutoModelForCausalLM.from_pretrained("model")))
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-1")
    assert tiny.same(tiny.weights(AutoModelForCausalLM.from_pretrained("out")), unbroken)
    assert curri("evaluate", "out", "--max_new_tokens", 2)["win_rate"]["count"] == 2


@pytest.mark.slow
def test_a_tiny_model_learns_the_answers_to_new_questions(curri):
    answers = {"one": "1", "two": "2", "three": "3"}
    words = save_model([*answers, *answers.values(), *"abcdef"])
    rng = random.Random(0)
    questions = sorted({" ".join([*rng.choices("abcdef", k=3), rng.choice([*answers])]) for _ in range(140)})
    data = write({"Question": question, "Answer": answers[question.split()[-1]]} for question in questions)
    flags = ["--max_new_tokens", 1, "--learning_rate", 0.003, "--max_steps", 50, "--no_chat", "--no_health"]
    curri(*TRAIN, "--dataset_name", data, *flags)
    held_out = tiny.lines(Path("out/_curri/held_out.jsonl"))

    def accuracy(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        logits = [tiny.plain_logits(model, [*map(words.index, row["prompt"].split())])[-1] for row in held_out]
        return sum(words[each.argmax()] == row["Answer"] for each, row in zip(logits, held_out, strict=True))

    assert len(held_out) >= 20
    assert accuracy("model") <= 0.4 * len(held_out)
    assert accuracy("out") >= 0.9 * len(held_out)
