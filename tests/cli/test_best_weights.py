"""A default run ends with the weights that do best on the held-out prompts, and says which those are."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from trl import DPOTrainer

from curri_plugins import health as checks
from curri_plugins.base import identity
from curri_plugins.cli.main import main
from tests import tiny
from tests.cli.test_defaults import TRAIN, load, write

SHORT = ("--dataset_name", "data.jsonl", "--per_device_train_batch_size", 16, "--gradient_checkpointing", False)


def write_scored(score, seed=0, count=120):
    """`score(response, rng)` scores three random responses to each prompt."""
    rng, rows = random.Random(seed), []
    for prompt in write("prompts", count):
        responses = [f" {first} {rng.choice(tiny.LETTERS)} " for first in rng.sample(tiny.LETTERS, 3)]
        rows.append({"prompt": prompt, "responses": responses, "scores": [score(each, rng) for each in responses]})
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def at_random(response, rng):
    return rng.random()


def by_first_letter(response, rng):
    return tiny.LETTERS.index(response[1]) + rng.gauss(0, 1.5)


def against_first_letter(response, rng):
    return -tiny.LETTERS.index(response[1])


def weights(folder):
    return tiny.weights(load(folder).cpu())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_scores_leave_the_initial_weights(curri, seed):
    write_scored(at_random, seed)
    _, health, held_out, _ = curri(*TRAIN, *SHORT, "--num_train_epochs", 3, "--seed", seed)["summary"]
    assert tiny.same(weights("out"), weights("model"))
    assert health.startswith("The initial weights were kept, because training showed no gain on the held-out prompts.")
    assert "--keep_last" in held_out
    assert identity.model_record(Path("out"))["step"] == 0
    assert curri("evaluate", "out", "--max_new_tokens", 2)["verdict"]["outcome"] == "initial_weights"


@pytest.mark.slow
def test_keep_last_keeps_the_last_weights(curri):
    write_scored(at_random)
    curri(*TRAIN, *SHORT, "--num_train_epochs", 2, "--keep_last")
    assert tiny.same(weights("out"), weights("out/checkpoint-16"))


@pytest.mark.slow
def test_one_epoch_with_no_gain_is_not_called_healthy(curri):
    write_scored(at_random)
    assert "Health warnings: no_gain at step 8" in curri(*TRAIN, *SHORT, "--num_train_epochs", 1)["summary"][1]
    write_scored(by_first_letter)
    assert "warning" not in curri(*TRAIN, *SHORT, "--num_train_epochs", 1)["summary"][1]


@pytest.mark.parametrize("flags", [[], ["--use_peft", "--eval_strategy", "epoch", "--dataloader_drop_last"]], ids=str)
@pytest.mark.slow
def test_a_run_that_overfits_keeps_its_best_epoch_even_if_resumed(curri, monkeypatch, flags):
    def evaluation_loop(trainer, *args, **kwargs):
        """From the third epoch on, the held-out loss is worse than at the start."""
        output = stock(trainer, *args, **kwargs)
        output.metrics["eval_loss"] += trainer.state.epoch > 2
        return output

    stock = DPOTrainer.evaluation_loop
    monkeypatch.setattr(DPOTrainer, "evaluation_loop", evaluation_loop)
    write_scored(by_first_letter)
    epoch = 7 if flags else 8
    train = [*TRAIN, *SHORT, "--num_train_epochs", 4, "--save_steps", epoch, *flags]
    summary = curri(*train)["summary"]
    losses = tiny.metrics("out", "eval_loss")
    best = epoch * losses.index(min(losses))
    assert len(losses) == 5
    assert best in (epoch, 2 * epoch)
    assert tiny.same(kept := weights("out"), weights(f"out/checkpoint-{best}"))
    assert summary[2].startswith(f"Kept the weights of step {best} (epoch {best // epoch})")
    assert "optimistic" in summary[2]
    check = tiny.lines(Path("out/_curri/health.jsonl"))[-1]
    assert check["step"] == best
    assert f"The model moved {check['kl']:.2g} nats" in summary[1]
    assert curri("evaluate", "out", "--max_new_tokens", 2)["chose_weights"] == 6

    shutil.move(f"out/checkpoint-{3 * epoch}", "kept")
    shutil.rmtree("out")
    assert curri(*train, "--resume_from_checkpoint", "kept")["summary"][:3] == summary[:3]
    assert tiny.same(weights("out"), kept)
    assert not Path("out/_curri/best.safetensors").exists()


@pytest.mark.slow
def test_a_run_that_is_stopped_keeps_its_last_weights(curri, monkeypatch):
    monkeypatch.setattr(checks, "chosen_falling", lambda *_: "It falls.")
    write_scored(by_first_letter)
    summary = curri(*TRAIN, *SHORT, "--health_stop", "--logging_steps", 5)["summary"]
    assert tiny.same(weights("out"), weights("out/checkpoint-5"))
    assert summary[2].startswith("On 6 held-out prompts, its preference accuracy")


@pytest.mark.parametrize(("held_out", "keeps_initial"), [(at_random, False), (against_first_letter, True)])
@pytest.mark.slow
def test_a_gain_on_many_new_prompts_gives_way_only_to_detectable_harm(curri, held_out, keeps_initial):
    """On the held-out prompts the initial model has the lower loss in both cases."""
    Path("data").mkdir()
    write_scored(held_out, seed=1, count=150)
    Path("data/test.jsonl").write_text("\n".join(Path("data.jsonl").read_text().splitlines()[120:]))
    write_scored(by_first_letter)
    Path("data.jsonl").rename("data/train.jsonl")
    curri(*TRAIN, *SHORT, "--dataset_name", "data", "--eval_strategy", "epoch", "--num_train_epochs", 2)
    losses = tiny.metrics("out", "eval_loss")
    assert losses[0] == min(losses)
    assert tiny.same(weights("out"), weights("model")) == keeps_initial


@pytest.mark.slow
def test_memorising_the_pairs_of_a_prompt_is_no_gain(curri):
    write_scored(at_random)
    flags = ("--pairs", "all", "--test_size", 0.2, "--num_train_epochs", 1)
    assert "no_gain" in curri(*TRAIN, *SHORT, *flags)["summary"][1]


JUDGED = ("--judge", f"{__name__}:judge", "--max_new_tokens", 2, "--test_size", 0.5, "--num_train_epochs", 3)


@pytest.fixture
def judged(curri, monkeypatch):
    """A judge of 64 prompts. It counts held-out responses by step, and rates them by `rate(step, row, is_even)`."""

    def judge(prompts, completion_ids, trainer_state):
        held_out = [row["prompt"] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))]
        step = trainer_state.global_step
        are_even = [float(ids[0] % 2 == 0) for ids in completion_ids]
        if prompts[0] not in held_out:
            return are_even if judge.teaches else [place % 2 for place in range(len(prompts))]
        judge.counts[step] += len(prompts)
        return [judge.rate(step, held_out.index(prompt), even) for prompt, even in zip(prompts, are_even, strict=True)]

    write("prompts", 64)
    judge.counts = Counter()
    judge.teaches = True
    monkeypatch.setitem(globals(), "judge", judge)
    return judge


@pytest.mark.slow
def test_with_a_judge_the_held_out_reward_chooses_and_no_response_is_judged_twice(curri, judged, capsys):
    judged.rate = lambda step, row, is_even: float(row < {0: 4, 2: 16, 4: 28, 6: 20}[step])
    train = [*TRAIN, *SHORT, *JUDGED, "--save_steps", 5]
    assert main([*map(str, train)]) == 0
    text = capsys.readouterr().out
    assert judged.counts == {0: 32 * 5, 2: 32 * 4, 4: 32 * 4, 6: 32 * 5}
    assert text.count("Held-out reward on") == 1
    assert "Kept the weights of step 4 (epoch 2), the best epoch on the held-out prompts.\nHeld-out reward on" in text
    assert "pass@1 12.5% 87.5% +75.0 points" in " ".join(text.split())
    assert curri("report", "out")["verdict"]["caveats"][0] == "chose_weights"

    judged.counts.clear()
    resumed = curri(*train, "--resume_from_checkpoint", "out/checkpoint-5")
    assert judged.counts == {6: 32 * 5}
    assert resumed["summary"][2] in text
    assert resumed["held_out_reward"]["figures"][0]["after"] == 0.875


@pytest.mark.slow
def test_the_last_weights_pass_the_gate_by_their_held_out_reward(curri, judged):
    judged.rate = lambda step, row, is_even: float(row < 4 + 4 * step)
    found = curri(*TRAIN, *SHORT, *JUDGED, "--keep_last", "--num_train_epochs", 2)
    assert judged.counts == {0: 32 * 5, 4: 32 * 5}
    assert found["summary"][2].endswith("Training helped: pass@1 rose on 16 prompts and fell on 0.")
    assert found["metrics"]["eval_curri/reward"] == 20 / 32
    assert curri("report", "out", "--gate")["verdict"]["passed"]


@pytest.mark.parametrize(("gain", "kept"), [(0.05, 6), (-0.05, 0)])
@pytest.mark.slow
def test_a_small_change_on_every_prompt_decides_though_the_prompts_differ_far_more(curri, judged, gain, kept):
    judged.teaches = False
    judged.rate = lambda step, row, is_even: row + gain * step
    found = curri(*TRAIN, *SHORT, *JUDGED)
    assert found["held_out_reward"]["step"] == kept
    assert tiny.same(weights("out"), weights("model")) == (kept == 0)
    assert ("kept its initial weights, so there is no change to report" in found["summary"][2]) == (kept == 0)


@pytest.mark.slow
def test_a_resumed_command_takes_a_new_learning_rate_and_otherwise_keeps_its_own(curri):
    train = [*TRAIN, "--dataset_name", "ranked.csv", "--max_steps", 4, "--save_steps", 1, "--logging_steps", 1]
    train += ["--lr_scheduler_type", "constant"]
    curri(*train)
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-1", "--learning_rate", 3e-4)
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-2")
    curri(*train, "--resume_from_checkpoint", "out/checkpoint-3", "--learning_rate", 1e-6)
    assert tiny.metrics("out", "learning_rate")[1:] == pytest.approx([3e-4, 3e-4, 1e-6])
