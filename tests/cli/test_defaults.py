"""From a usual file to an exported model, with all that TRL and we leave on.

That is saving, gradient checkpointing, `max_length`, padding, the logging interval, packing and health checks.
"""

import argparse
import itertools
import json
import random
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from curri_plugins import CurriError
from curri_plugins.models.generation.engine import Engine
from curri_plugins.recipes import defaults
from tests import tiny

TRAIN = ("train", "--model_name_or_path", "model", "--output_dir", "out")
FACTORS = {
    "layout": ("pairs", "scored_pairs", "lists", "chats", "prompts"),
    "recipe": (None, "curriculum", "labelled"),
    "lora": (False, True),
    "evaluates": (False, True),
    "bf16": (False, True),
}
RUNS = [
    ("pairs", None, False, False, False),
    ("pairs", "curriculum", True, True, True),
    ("pairs", "labelled", True, False, False),
    ("scored_pairs", None, True, True, False),
    ("scored_pairs", "curriculum", False, False, False),
    ("scored_pairs", "labelled", False, True, True),
    ("lists", None, False, True, True),
    ("lists", "curriculum", True, False, False),
    ("lists", "labelled", False, False, False),
    ("chats", None, True, False, True),
    ("chats", "curriculum", False, True, False),
    ("chats", "labelled", True, True, False),
    ("prompts", None, True, False, False),
    ("prompts", "curriculum", False, False, True),
    ("prompts", "labelled", False, True, False),
]
CHOSEN, REJECTED = " a a c ", " b b c "


def counts_a(completions):
    return [text.split().count("a") - text.split().count("b") for text in completions]


def write(layout, count=24, name="data.jsonl"):
    rng = random.Random(0)
    prompts = [f"t{number % 48} {' '.join(rng.choices('cdefgh', k=2))} t{number // 48}" for number in range(count)]
    pair = {"chosen": CHOSEN, "rejected": REJECTED}
    rows = {
        "pairs": lambda prompt: {"prompt": prompt, **pair},
        "scored_pairs": lambda prompt: {
            "prompt": prompt,
            **pair,
            "score_chosen": rng.randint(6, 9),
            "score_rejected": 2,
        },
        "lists": lambda prompt: {"prompt": prompt, "responses": [REJECTED, " c d ", CHOSEN], "scores": [10, 50, 90]},
        "chats": lambda prompt: {
            side: [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
            for side, text in pair.items()
        },
        "prompts": lambda prompt: {"prompt": prompt},
    }
    Path(name).write_text("".join(f"{json.dumps(rows[layout](prompt))}\n" for prompt in prompts))
    return prompts


def recipe_flags(recipe, layout):
    """The papers' recipes are for eight GPUs. `labelled` is the one with pairs that suits the layout."""
    if recipe == "curriculum":
        sampling = "{name: perplexity_spread, samples: 3, max_new_tokens: 3}"
        small = ["--gradient_accumulation_steps", 1, "--per_device_train_batch_size", 8, "--prompt_scorer", sampling]
        return ["--recipe", "curriculum", *small, "--reference_policy", "{name: kl_adaptive, max_new_tokens: 3}"]
    if recipe is None:
        return []
    if layout == "prompts":
        return ["--no_groups", "--sampler", "{name: best_worst, candidates: 4}"]
    return ["--no_groups", "--labels", "hard" if layout in ("pairs", "chats") else "soft"]


def load(folder):
    if Path(folder, "adapter_config.json").exists():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def margins(model, prompts, is_chat):
    encode = tiny.tokenizer().encode

    def log_prob(prompt, response):
        ids = encode(f"user {prompt} </s> assistant" if is_chat else prompt)
        return tiny.plain_log_probs(model, ids, encode(response)).sum()

    return torch.stack([log_prob(prompt, CHOSEN) - log_prob(prompt, REJECTED) for prompt in prompts])


def test_the_runs_cover_every_two_settings_together():
    for (first, ours), (second, theirs) in itertools.combinations(enumerate(FACTORS.values()), 2):
        assert {(run[first], run[second]) for run in RUNS} == set(itertools.product(ours, theirs))


@pytest.mark.parametrize(tuple(FACTORS), RUNS)
@pytest.mark.slow
def test_a_file_becomes_a_model_that_prefers_the_chosen_response(curri, layout, recipe, lora, evaluates, bf16):
    prompts = write(layout)
    judge = ["--judge", f"{__name__}:counts_a"] if layout == "prompts" else []
    train = [*TRAIN, "--dataset_name", "data.jsonl", "--num_train_epochs", 3, "--bf16", bf16, "--save_steps", 4]
    train += [*recipe_flags(recipe, layout), "--learning_rate", 0.02 if lora else 0.005]
    train += [*judge, "--max_new_tokens", 8, "--temperature", 1.5] if judge else []
    train += (
        ["--use_peft", "--lora_target_modules", "q_proj", "v_proj", "down_proj", "--lora_dropout", 0] if lora else []
    )
    train += ["--test_size", 0.25, "--eval_strategy", "epoch"] if evaluates else []

    curri(*train)
    unbroken = margins(load("out"), prompts, layout == "chats")
    shutil.move("out/checkpoint-4", "kept")
    shutil.rmtree("out")
    next_command = curri(*train, "--resume_from_checkpoint", "kept")["summary"][-1].partition("Next: curri ")[2]
    trained = margins(load("out"), prompts, layout == "chats")
    assert torch.equal(trained, unbroken)
    gains = trained - margins(load("model"), prompts, layout == "chats")
    assert (gains > 0).float().mean() >= (0.75 if judge else 1)

    evaluate = shlex.split(next_command) if evaluates else ["evaluate", "out", "data.jsonl", *judge]
    found = curri(*evaluate, "--max_new_tokens", 8, "--grid", 1, 1)
    assert "reward" in found if judge else found["preference_accuracy"]["rate"] == 1
    assert ("trained_on" in found) != evaluates
    curri("export", "out", "merged")
    torch.testing.assert_close(margins(load("merged"), prompts, layout == "chats"), trained, atol=1e-3, rtol=0)


def test_with_no_setting_it_holds_prompts_out_and_says_what_it_did(curri):
    write("lists", 140)
    result = curri(*TRAIN, "--dataset_name", "data.jsonl", "--learning_rate", 0.003)
    trained_on, moved, held_out, following = result["summary"]
    settings = tiny.plan("out")["settings"]
    assert (settings["curriculum"], settings["reference_policy"]["name"]) == (None, "fixed")
    assert settings["groups"]["loss"]["name"] == "all_pairs"
    assert trained_on == "Trained on 133 prompts with 399 scored responses, for 17 steps."
    assert f"The model moved {result['metrics']['curri/kl_to_start']:.2g} nats per token" in moved
    assert held_out.startswith("On 7 held-out prompts, its preference accuracy is")
    assert following.endswith("Next: curri evaluate out")
    assert curri("evaluate", "out", "--max_new_tokens", 2)["preference_accuracy"]["count"] == 7 * 3
    assert curri("plan", "data.jsonl", "--recipe", "recommended")["steps"] == 8 * 17  # With no learning rate.


@pytest.mark.parametrize(
    ("prompts", "flags", "kept"), [(99, [], 99), (100, [], 95), (100, ["--test_size", 0], 100), (10_400, [], 9_900)]
)
@pytest.mark.matrix
def test_how_many_prompts_are_held_out(curri, prompts, flags, kept):
    write("lists", prompts)
    assert curri("plan", "data.jsonl", "--recipe", "recommended", *flags)["rows"] == kept


@pytest.mark.parametrize(
    ("flags", "methods"),
    [
        (["--prompt_scorer", "length"], {"groups", "curriculum"}),
        (["--reference_policy", "interval"], {"groups", "interval"}),
        (["--pairs", "top"], set()),
        (["--no_groups"], set()),
        (["--judge", "tests.tiny:likes_a", "--sampler", "{name: mix_r, weigh_loss: true}"], {"curriculum"}),
        (["--loss_type", "ipo"], set()),
        (["--precompute_ref_log_probs"], set()),
        (["--no_groups", "--labels", "soft", "--grid", 1, 2], {"labels", "curriculum"}),
    ],
)
@pytest.mark.matrix
def test_a_flag_turns_its_method_on_and_groups_give_way(curri, flags, methods):
    curri(*TRAIN, "--dataset_name", "ranked.csv", "--max_steps", 1, *flags)
    settings = tiny.plan("out")["settings"]
    found = {name for name in ("groups", "curriculum", "labels") if settings[name]}
    assert found | {settings["reference_policy"]["name"]} - {"fixed"} == methods


def test_a_large_group_is_trained_on_whole(curri):
    responses = [f" {first} {second} " for first, second in itertools.product("abcd", repeat=2)]
    Path("data.json").write_text(json.dumps([{"prompt": "t0", "responses": responses, "scores": [*range(16)]}]))
    assert curri(*TRAIN, "--dataset_name", "data.json")["metrics"]["curri/group_size"] == 16


def test_prompts_that_differ_in_case_or_spacing_are_held_out_together(curri):
    spellings = (str, str.upper, lambda prompt: f" {prompt.replace(' ', '  ')} ")
    rows = [
        {"prompt": spell(prompt), "chosen": " a", "rejected": " b"}
        for prompt in tiny.prompts(12)
        for spell in spellings
    ]
    Path("data.json").write_text(json.dumps(rows))
    curri(*TRAIN, "--dataset_name", "data.json", "--test_size", 0.25, "--max_steps", 1)
    held = [row["prompt"].lower().split()[0] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))]
    assert (len(held), len(set(held))) == (9, 3)


@pytest.mark.parametrize("flags", [[], ["--use_peft"], ["--bf16", True]], ids=str)
@pytest.mark.slow
def test_with_no_learning_rate_a_kl_target_finds_one_and_a_resumed_run_keeps_to_it(curri, flags):
    prompts = write("lists", 96)
    train = [*TRAIN, "--dataset_name", "data.jsonl", "--save_steps", 5, "--num_train_epochs", 1, *flags]
    metrics = curri(*train)["metrics"]
    assert 1 / 5 < metrics["curri/kl_to_start"] / tiny.plan("out")["settings"]["target_kl"] < 2
    unbroken = margins(load("out"), prompts, False)
    assert (unbroken - margins(load("model"), prompts, False)).min() > 1
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-5")
    assert torch.equal(margins(load("out"), prompts, False), unbroken)


@pytest.mark.parametrize(
    ("layout", "given", "epochs"),
    [
        ("lists", {}, 3),
        ("pairs", {"target_kl": 0.1}, 3),
        ("lists", {"learning_rate": 1e-4}, 1),
        ("lists", {"num_train_epochs": 2}, 2),
        ("pairs", {"no_groups": True}, 1),
    ],
    ids=str,
)
def test_under_a_target_a_small_file_of_groups_gets_more_epochs_as_planned(curri, monkeypatch, layout, given, epochs):
    monkeypatch.setattr(defaults, "_PROMPTS_TO_SEE", 24)
    write(layout, 8)
    settings = {"model_name_or_path": "model", "dataset_name": "data.jsonl", "per_device_train_batch_size": 64}
    Path("run.yaml").write_text(json.dumps(settings | given))
    assert sum(stage["steps"] for stage in curri("plan", "--config", "run.yaml")["stages"]) == epochs
    assert curri("train", "--config", "run.yaml", "--output_dir", "out")["steps"] == epochs


@pytest.mark.parametrize(("prompts", "epochs"), [(5, 8), (400, 4), (1000, 2), (1100, 1), (5000, 1)])
def test_the_epochs_go_by_distinct_prompts(prompts, epochs):
    rows = Dataset.from_dict({"prompt": [str(number // 2) for number in range(2 * prompts)]})
    assert defaults.epochs_with_target(argparse.Namespace(), rows) == epochs


def test_a_target_that_nobody_asked_for_gives_way(curri):
    train = [*TRAIN, "--dataset_name", "ranked.csv", "--lr_scheduler_type", "reduce_lr_on_plateau", "--test_size", 0.25]
    train += ["--eval_strategy", "epoch", "--logging_steps", 1, "--num_train_epochs", 1]
    assert "cannot control a ReduceLROnPlateau" in curri(*train, "--target_kl", "auto", status=2)
    curri(*train)
    assert tiny.metrics("out", "learning_rate") == [1e-6] * 2
    curri(*train, "--resume_from_checkpoint", "true", "--num_train_epochs", 2)
    assert tiny.plan("out")["settings"]["target_kl"] is None
    assert curri(*TRAIN, "--dataset_name", "ranked.csv", "--max_steps", 1, "--warmup_steps", 1)["steps"] == 1


def test_so_it_does_for_a_model_that_cannot_be_sampled_from(curri, monkeypatch):
    monkeypatch.setattr(Engine, "sample", mock.Mock(side_effect=CurriError("No cache.")))
    curri(*TRAIN, "--dataset_name", "ranked.csv", "--no_health", "--logging_steps", 1)
    assert tiny.metrics("out", "learning_rate")[0] == 1e-6


def test_a_run_that_moves_nothing_says_so_and_why(curri):
    summary = curri(*TRAIN, "--dataset_name", "ranked.csv", "--use_peft", "--learning_rate", 1e-6)["summary"]
    assert summary[1].startswith("The model did not change.")
    assert "learning_rate=1e-06" in summary[1]
    curri("export", "out", "merged")
    card = Path("merged/README.md").read_text()
    assert "**The model did not change.**" in card
    assert "neither loop" not in card


def test_no_held_out_row_is_dropped_with_the_last_batch_and_a_tie_is_no_loss(curri):
    flags = ("--test_size", 0.25, "--dataloader_drop_last", "--learning_rate", 0, "--no_health")
    summary = curri(*TRAIN, "--dataset_name", "ranked.csv", *flags)["summary"]
    assert summary[2] == "On 3 held-out prompts, it ranks every pair just as the initial model does."


def constant(completions):
    return [1.0] * len(completions)


def test_a_constant_judge_is_named(curri):
    judged = [*TRAIN, "--dataset_name", "data.jsonl", "--judge", f"{__name__}:constant", "--max_new_tokens", 2]
    write("prompts", 64)
    in_rounds = curri(*judged, "--resample_every", "epoch", status=2)
    assert "check that the judge or reward function reads the responses" in in_rounds
    write("prompts", 8)
    moved = curri(*judged, "--learning_rate", 0.01)["summary"][1]
    assert moved.startswith("The model did not change. Throughout the run, all the responses to a prompt had the same")


def test_a_base_model_gets_a_plain_chat_template_and_keeps_it(curri):
    Path("model/chat_template.jinja").unlink()
    write("chats")
    curri("plan", "data.jsonl", "--model", "model", "--prompt_scorer", "length")
    curri(*TRAIN, "--dataset_name", "data.jsonl", "--learning_rate", 0.005, "--test_size", 0.25)
    assert curri("evaluate", "out", "--max_new_tokens", 2)["preference_accuracy"]["rate"] == 1
    curri("export", "out", "merged")
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    rendered = AutoTokenizer.from_pretrained("merged").apply_chat_template(
        turns, add_generation_prompt=True, tokenize=False
    )
    assert rendered == "User: a\n\nAssistant: b</s>\n\nUser: c\n\nAssistant:"


@pytest.mark.parametrize("layout", ["lists", "scored_pairs"])
@pytest.mark.slow
def test_a_stream_is_trained_on_as_groups_with_a_kl_target_and_resumes(curri, layout):
    Path("data").mkdir()
    prompts = write(layout, name="data/train.jsonl")
    train = [*TRAIN, "--dataset_name", "data", "--dataset_streaming", "--max_steps", 8, "--save_steps", 5]
    assert curri(*train)["summary"][0] == "Trained on a stream, for 8 steps."
    assert tiny.plan("out")["settings"]["groups"]
    unbroken = margins(load("out"), prompts, False)
    assert (unbroken - margins(load("model"), prompts, False)).min() > 1
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-5")
    assert torch.equal(margins(load("out"), prompts, False), unbroken)
