"""The recipes that ship with the package."""

import re
import shlex
from pathlib import Path

import pytest

from curri_plugins.recipes import config
from tests import tiny

CHANGELOG = Path(__file__).resolve().parents[2] / "CHANGELOG.md"
TINY = "--model_name_or_path model --dataset_name ranked.csv --output_dir out --gradient_checkpointing false"


def train(curri, recipe, *flags):
    found = curri("train", *recipe, *TINY.split(), "--save_strategy", "no", *flags)
    settings = tiny.plan("out")["settings"]
    assert (settings["curriculum"], settings["reference_policy"]) == (None, {"name": "fixed"})
    return found["steps"], settings


def flags_that_replace(recipe):
    return shlex.split(re.search(rf"\| `--recipe {recipe}` \| `([^`]+)`", CHANGELOG.read_text())[1])


def test_the_recommended_recipe_trains_on_whole_groups(curri):
    steps, _ = train(curri, ["--recipe", "recommended"], "--per_device_train_batch_size", 4, "--logging_steps", 1)
    assert steps == 8 * 12 / 4  # A file this small gets 8 epochs.
    assert 4 * sum(tiny.metrics("out", "curri/group_size")) == 8 * 48


def test_the_flags_that_keep_the_earlier_online_defaults_give_three_rounds_of_mix_p_with_replay(curri):
    earlier = shlex.split(re.search(r"`(--sampler '{name: mix_p[^`]+)`", CHANGELOG.read_text())[1])
    judged = ["--judge", "tests.tiny:likes_a", "--max_new_tokens", 3, "--logging_steps", 1]
    _, settings = train(curri, earlier, *judged, "--per_device_train_batch_size", 12)
    assert (settings["online"]["sampler"]["name"], settings["online"]["decoding"]["temperature"]) == ("mix_p", 0.7)
    assert tiny.metrics("out", "curri/group_size") == [2, 4, 6]


def test_the_flags_that_replace_the_recipe_stored_pair_the_best_with_every_other_under_soft_labels(curri):
    steps, settings = train(curri, flags_that_replace("stored"), "--per_device_train_batch_size", 4)
    assert steps == 12 * 3 / 4
    assert settings["labels"].items() >= {"name": "soft", "reward_scale": "auto"}.items()


def test_the_flags_that_replace_the_recipe_online_give_three_rounds_of_best_against_worst(curri):
    _, settings = train(curri, flags_that_replace("online"), "--judge", "tests.tiny:likes_a", "--max_new_tokens", 3)
    sampler = {"name": "best_worst", "candidates": 4}
    assert settings["online"].items() >= {"sampler": sampler, "labels": "soft"}.items()
    assert [event["step"] for event in tiny.events(Path("out"), "round")] == [0, 8, 16]


def test_a_config_and_flags_override_a_recipe(curri):
    Path("mine.yaml").write_text("reward_scale: 2\nbeta: 0.3\n")
    _, settings = train(curri, ["--recipe", "recommended", "--config", "mine.yaml"], "--beta", 0.5, "--max_steps", 1)
    assert (settings["groups"]["loss"]["reward_scale"], settings["beta"]) == (2, 0.5)
    assert "Did you mean 'samplers'" in curri("train", "--recipe", "sampler", status=2)
    assert curri("plan", "ranked.csv", "--recipe", "curriculum", "--model", "model", "--prompt_scorer", "length")


@pytest.mark.parametrize("name", ["curriculum", "samplers"])
def test_the_recipes_for_eight_gpus_shard_and_compute_in_bf16(name, monkeypatch):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # The arguments set it.
    parser, _ = config.parser_for(config.load_config(config.shipped_recipe(name)))
    args = parser.parse_args_into_dataclasses([])[1]
    assert (args.fsdp_plugin_args["fsdp_version"], args.bf16) == (2, True)
