"""The protocol is fair, and the published tables are those of the stored results."""

import dataclasses
import os

import pytest
import torch

from benchmarks.study import overview, page, papers, protocol, puzzles, running, scripts, solvable, verifiable, whole
from benchmarks.study.__main__ import main
from curri_plugins.base import files

ONLINE = protocol.TASKS["online"].arms


def first_logit(model, tokenizer, prompts):
    return model(solvable.as_ids(prompts)).logits[:, -1, 0].tolist()


def shrunk(task, arms):
    """One trial and two seeds, at the shortest length, with a metric that costs little."""
    search = task.search | {"length": min(task.search["length"]), "learning_rate": 1e-4}
    return dataclasses.replace(task, arms=arms, search=search, trials=1, seeds=2, metric=lambda start: first_logit)


@pytest.mark.slow
def test_every_online_arm_has_six_responses_to_a_prompt_judged(tmp_path):
    task, calls = protocol.TASKS["online"], dict.fromkeys(ONLINE, 0)

    def counted(name):
        def judge(prompts, completions):
            calls[name] += len(prompts)
            return solvable.exact_judge(prompts, completions)

        return protocol.Arm(task.arms[name].changes | {"judge": judge}, None)

    task = dataclasses.replace(shrunk(task, {name: counted(name) for name in ONLINE}), baselines=())
    running.run(task, tmp_path, tmp_path, 0, None)
    assert calls == dict.fromkeys(ONLINE, solvable.RESPONSES * solvable.TRAINING_PROMPTS)


def test_every_control_is_an_arm_of_its_task():
    for task in (protocol.TASKS | papers.TASKS).values():
        assert {arm.control for arm in task.arms.values()} <= {*task.arms, *task.baselines, None}


@pytest.mark.slow
def test_from_the_command_to_a_table(tmp_path, monkeypatch):
    task = protocol.TASKS["exact"]
    task = dataclasses.replace(shrunk(task, {"groups": task.arms["groups"]}), config=task.config | {"max_steps": 12})
    monkeypatch.setitem(protocol.TASKS, "exact", task)
    monkeypatch.setattr(solvable, "NegativeGap", task.metric)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The command changes it.
    command = ["exact", "--runs", str(tmp_path / "runs"), "--results", str(results := tmp_path / "results")]
    main([*command, "--tune_only"])
    assert not [*results.glob("*"), *tmp_path.rglob("*-seed-*")]
    main(command)
    arms = files.read_json(results / "exact.json")["arms"]
    difference = arms["groups"]["mean"] - arms["stock_all_pairs"]["mean"]
    assert arms["groups"]["against"]["stock_all_pairs"][0] == pytest.approx(difference)
    assert f"| `groups` | {-arms['groups']['mean']:.3f} |" in (results / "README.md").read_text()


def test_the_published_tables_are_those_of_the_results():
    text = page.EVIDENCE.read_text()
    assert (page.RESULTS / "README.md").read_text() == page.full_tables(page.RESULTS)
    for name, table in overview.TABLES.items():
        assert f"<!-- {name} -->\n{table(page.summaries(page.RESULTS))}\n" in text


@pytest.mark.slow
def test_the_script_and_the_command_train_on_the_same_prompts_and_tuning_reads_no_test_prompt(tmp_path, monkeypatch):
    read, task = [], protocol.TASKS["exact"]

    def metric(model, tokenizer, prompts):
        read.append(set(prompts))
        return first_logit(model, tokenizer, prompts)

    monkeypatch.setattr(solvable, "TRAINING_PROMPTS", 8)
    monkeypatch.setattr(solvable, "HELD_OUT_PROMPTS", 4)
    task = dataclasses.replace(
        task, metric=lambda start: metric, config=task.config | {"max_steps": 2, "test_size": 0.25}
    )
    monkeypatch.setitem(whole.TASKS, "exact", scripts.Stored(task, "all", solvable.LENGTH))
    monkeypatch.setattr(whole, "TRIALS", 3)
    monkeypatch.setattr(whole, "SEEDS", 2)
    assert whole.run_task(tmp_path, tmp_path, True, "exact") is None
    held_out = {name: set(prompts) for name, prompts in files.read_json(tmp_path / "exact/held_out.json").items()}
    assert read == [held_out["validation"]] * 4
    found = whole.run_task(tmp_path, tmp_path, False, "exact")
    assert read[4:] == [held_out["test"]] * 6
    trained_on = {row["prompt"] for row in files.read_lines(tmp_path / "exact/training.jsonl")}
    assert len(trained_on | held_out["test"] | held_out["validation"]) == 2 * len(trained_on) == 16
    assert found["parameters"] == max(found["trials"], key=lambda trial: trial["value"])["parameters"]
    tuned, ours = found["arms"]["tuned"], found["arms"]["no_settings"]
    assert ours["against_tuned"][0] == pytest.approx(ours["mean"] - tuned["mean"])


def test_every_verifiable_arm_samples_its_budget_and_the_pass_rate_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(puzzles, "_START_PASS_RATE", 0.05)
    task = dataclasses.replace(verifiable.TASKS["verifiable"], prompts=40, held_out=8, steps=20, step_prompts=2)
    task.prepare(tmp_path / "model")
    for arm in ("dpo+curriculum", "grpo", "grpo+dynamic"):
        job = verifiable.Job(arm, 1e-4, 0.1 * arm.startswith("dpo"), budget=0.25)
        assert verifiable.train(task, tmp_path, job, str(tmp_path / arm))["responses"] == 5 * 2 * 4

    (model, tokenizer), rows = verifiable.load(tmp_path), [{"prompt": "7>", "answer": "7"}]
    torch.manual_seed(0)
    drawn = model.generate(torch.tensor([[8, 11]] * 4000), do_sample=True, top_k=0, max_new_tokens=2)[:, 2:]
    rewards = puzzles.is_right(tokenizer.batch_decode(drawn, skip_special_tokens=True), ["7"] * 4000, drawn.tolist())
    assert puzzles.log_probs(model, tokenizer, rows).exp().item() == pytest.approx(sum(rewards) / 4000, abs=0.03)
