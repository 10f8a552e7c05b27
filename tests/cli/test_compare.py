import json
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification
from trl import DPOTrainer

from curri_plugins import AutoCallback, CurriError, CurriWarning, compare, evaluate
from curri_plugins.evaluation.comparing import runs
from curri_plugins.evaluation.comparing.arms import Arm, split_by_prompt
from curri_plugins.evaluation.comparing.runs import Referee, Runner
from tests import tiny
from tests.evaluation import many

BASE = {
    "model_name_or_path": "model",
    "dataset_name": "pairs.jsonl",
    "output_dir": "out",
    "learning_rate": 1e-3,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 5,
    "gradient_checkpointing": False,
    "prompt_scorer": "length",
    "grid": [2, 1],
    "reference_policy": "fixed",
}
ONE_SETTING = {"trials": 1, "seeds": 2}


@pytest.fixture(autouse=True)
def data(curri):
    tiny.pairs(48).to_json("pairs.jsonl")
    Path("run.yaml").write_text(yaml.safe_dump(BASE))


@pytest.fixture
def trainers(monkeypatch):
    """Each that trains, in order."""
    seen, train = [], DPOTrainer.train
    monkeypatch.setattr(DPOTrainer, "train", lambda self, *args, **kw: seen.append(self) or train(self, *args, **kw))
    return seen


@pytest.mark.slow
def test_from_a_config_to_a_page_and_tuned_configs(curri, trainers):
    found = curri("compare", "--config", "run.yaml", "--trials", 3, "--seeds", 2)
    stock, ours = found["arms"]["stock"], found["arms"]["config"]
    first = [{"learning_rate": rate, "beta": 0.1, "length": 1} for rate in (1e-3, 4e-4)]
    assert [[trial["parameters"] for trial in arm["trials"][:2]] for arm in (stock, ours)] == [first, first]
    assert found["prompts"] == {"training": 28, "validation": 10, "test": 10}
    assert len({tuple(sorted(trainer.train_dataset["prompt"])) for trainer in trainers}) == 1
    assert len(trainers[0].train_dataset) == 28
    # The arms take turns. The stock one is not attached, and so has TRL's own methods.
    assert [any(isinstance(each, AutoCallback) for each in t.callback_handler.callbacks) for t in trainers] == [
        False,
        True,
    ] * 5
    assert [(trainer.args.seed, trainer.args.data_seed) for trainer in trainers[6:]] == [(43, 43)] * 2 + [(44, 44)] * 2
    best = max((trial for trial in ours["trials"] if trial["state"] == "complete"), key=lambda trial: trial["value"])
    tuned, last = yaml.safe_load(Path(ours["config"]).read_text()), trainers[-1].args
    assert list(best["parameters"].values()) == [last.learning_rate, last.beta, last.num_train_epochs]
    assert tuned == BASE | {name: getattr(last, name) for name in ("learning_rate", "beta", "num_train_epochs")}
    assert found["differences"][0]["mean"] == pytest.approx(ours["mean"] - stock["mean"])
    assert found["verdict"] in Path(found["page"]).read_text()
    curri("train", "--config", stock["config"])
    assert trainers[-1].args.learning_rate == stock["parameters"]["learning_rate"]


@pytest.mark.slow
def test_the_test_figure_is_plain_accuracy_on_prompts_that_no_run_saw(curri, trainers):
    found = compare(BASE | {"test_size": 0.2, "learning_rate": 1e-4}, **ONE_SETTING)
    policy, start, encode = trainers[-1].model, tiny.model(), tiny.tokenizer().encode
    curri("train", "--config", "run.yaml", "--test_size", 0.2, "--max_steps", 1)
    rows = tiny.lines(Path("out/_curri/held_out.jsonl"))

    def gain(row, side):
        ids = encode(row["prompt"]), [*encode(row[side]), tiny.EOS]
        return (tiny.plain_log_probs(policy, *ids) - tiny.plain_log_probs(start, *ids)).sum()

    expected = sum(gain(row, "chosen") > gain(row, "rejected") for row in rows) / len(rows)
    assert found["arms"]["config"]["by_seed"][-1] == pytest.approx(expected)
    assert not {row["prompt"] for row in rows} & set(trainers[0].train_dataset["prompt"])


@pytest.mark.slow
def test_it_goes_on_where_it_stopped_and_reruns_only_an_arm_that_changed(trainers, monkeypatch):
    def figures(found):
        return [(arm["by_seed"], arm["trials"]) for arm in found["arms"].values()]

    expected, run = compare(BASE, trials=2, seeds=2, output_dir="unbroken"), Runner.__call__
    trainers.clear()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(Runner, "__call__", lambda self, job: run(self, job) if len(trainers) < 3 else 1 / 0)
        compare(BASE, trials=2, seeds=2)
    assert (figures(compare(BASE, trials=2, seeds=2)), len(trainers)) == (figures(expected), 8)
    compare(BASE | {"grid": [3, 1]}, trials=2, seeds=2)
    assert len(trainers) == 12


@pytest.mark.slow
def test_processes_give_the_figures_of_one():
    arms = ["stock", "stock"]
    lora = BASE | {"use_peft": True, "learning_rate": 1e-2}
    spread, alone = (compare(lora, arms, **ONE_SETTING, devices=d, output_dir=str(d)) for d in (["cpu", "cpu"], None))
    assert spread["arms"]["stock_2"]["by_seed"] == alone["arms"]["stock"]["by_seed"]
    assert spread["arms"]["stock_2"]["kl"] == pytest.approx(alone["arms"]["stock"]["kl"])
    assert (spread["winner"], spread["differences"][0]["interval"]) == (None, [0, 0])
    assert "too little data" in spread["verdict"]
    assert not Path(spread["page"]).with_name("winner.yaml").exists()


@pytest.mark.slow
def test_processes_that_tune_one_arm_at_once_try_different_settings():
    compare(BASE, ["stock", "config"], trials=3, seeds=0)
    found = compare(BASE, ["stock", "groups"], trials=3, seeds=0, devices=["cpu", "cpu"])
    assert len({str(trial["parameters"]) for trial in found["arms"]["groups"]["trials"]}) == 3


@pytest.mark.slow
def test_a_trial_that_starts_over_does_not_repeat_one_that_overtook_it():
    compare(BASE, trials=2, seeds=0)
    for folder in list(Path().glob("out/**/trial-2")):
        folder.rename(folder.with_name("trial-3"))
    for arm in compare(BASE, trials=3, seeds=0)["arms"].values():
        assert [trial["parameters"]["learning_rate"] for trial in arm["trials"]] == [1e-3, 2.5e-3, 4e-4]


@pytest.mark.slow
def test_each_worker_begins_with_its_own_device_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert (runs.choose_devices(None), runs.choose_devices([1, "cpu"])) == (["5", "7"], ["7", "cpu"])
    with runs._start_worker("7", 1, b"") as worker:
        assert worker.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "7"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"


@pytest.mark.slow
def test_a_better_arm_wins_and_a_degenerate_one_cannot(curri):
    many.pairs(66).to_json("pairs.jsonl")
    Path("run.yaml").write_text(yaml.safe_dump(BASE | {"test_size": 0.3}))
    search = "{learning_rate: [1e-12, 10]}"
    arms = "{idle: {learning_rate: 1e-12}, wild: {learning_rate: 0.3}}"
    flags = ("--config", "run.yaml", "--trials", 1, "--seeds", 3, "--search", search)
    found = curri("compare", *flags, "--arms", "config", arms)
    assert (found["winner"], found["arms"]["idle"]["mean"], found["arms"]["wild"]["degenerate"]) == (
        "config",
        0.5,
        True,
    )
    assert yaml.safe_load(Path(found["config"]).read_text())["learning_rate"] == 1e-3


@pytest.mark.parametrize(
    ("settings", "is_ruled_out"),
    [
        ({}, False),
        ({"max_kl": 0.01}, True),
        ({"max_kl": 0.01, "no_health": True, "reference_policy": "kl_adaptive"}, False),
    ],
)
@pytest.mark.slow
def test_a_large_kl_rules_a_run_out_only_past_the_users_budget(settings, is_ruled_out):
    stock = compare(BASE | {"learning_rate": 0.003} | settings, trials=1, seeds=1)["arms"]["stock"]
    assert (stock["degenerate"], stock["past_budget"]) == (False, is_ruled_out)
    assert ("runaway_kl" in stock["health"]) == ("no_health" in settings)


@pytest.mark.slow
def test_a_trial_that_is_behind_is_pruned(trainers):
    search = {"learning_rate": [1e-12, 2e-3], "length": 1}
    found = compare(BASE, ["stock", "config"], trials=6, seeds=1, search=search)
    states = [
        trial["state"]
        for trials in zip(*(a["trials"] for a in found["arms"].values()), strict=True)
        for trial in trials
    ]
    assert "pruned" in states
    assert [each.state.global_step < each.state.max_steps for each in trainers[:12]] == [s == "pruned" for s in states]


@pytest.mark.slow
def test_with_a_judge_and_an_online_config(trainers):
    online = {"judge": tiny.likes_a, "max_new_tokens": 4, "num_train_epochs": 2, "learning_rate": 3e-3}
    found = compare(BASE | online, **ONE_SETTING)
    rounds = [len(tiny.events(trainer.args.output_dir, "round")) for trainer in trainers[:2]]
    assert (found["metric"], rounds) == ("reward", [1, 12])  # Our arm samples at every step.
    assert yaml.safe_load(Path(found["arms"]["config"]["config"]).read_text())["judge"] == "tests.tiny:likes_a"


@pytest.mark.slow
def test_a_longer_online_run_gets_no_more_rounds(trainers):
    online = {"judge": tiny.likes_a, "max_new_tokens": 2, "num_train_epochs": 2, "resample_every": 1}
    found = compare(BASE | online | {"no_health": True}, trials=1, seeds=0, search={"length": 2})
    assert (trainers[1].state.epoch, len(tiny.events(trainers[1].args.output_dir, "round"))) == (4, 2)
    assert yaml.safe_load(Path(found["arms"]["config"]["config"]).read_text())["resample_every"] == 2


def first_logit(model, tokenizer, prompts):
    assert (model.training, torch.is_grad_enabled()) == (False, False)
    return [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1, 0] for prompt in prompts]


@pytest.mark.slow
def test_a_metric_of_ones_own_decides(curri, trainers):
    name = "tests.cli.test_compare:first_logit"
    found = curri("compare", "--config", "run.yaml", "--trials", 1, "--seeds", 2, "--metric", name)
    policy = trainers[-1].model.eval()
    curri("train", "--config", "run.yaml", "--test_size", 0.2, "--max_steps", 1)
    prompts = [row["prompt"] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))]
    with torch.no_grad():
        expected = torch.stack(first_logit(policy, tiny.tokenizer(), prompts)).mean().item()
    assert found["arms"]["config"]["by_seed"][-1] == pytest.approx(expected, abs=1e-6)
    assert f"the metric {name}" in Path(found["page"]).read_text()


@pytest.mark.parametrize("returned", [0.5, [0.5], ["good"] * 10, [float("nan")] * 10])
@pytest.mark.matrix
def test_a_metric_must_give_a_number_for_each_prompt(returned):
    with pytest.raises(CurriError, match="a finite number for each of the 10 prompts"):
        compare(BASE, metric=lambda *_: returned)


@pytest.mark.slow
def test_with_no_seeds_the_test_prompts_are_unread_and_the_trials_are_kept(trainers):
    def metric(model, tokenizer, prompts):
        with Path("asked.txt").open("a") as file:
            print(*prompts, sep=",", file=file)
        return [0.25] * len(prompts)

    def asked():
        return [frozenset(line.split(",")) for line in Path("asked.txt").read_text().splitlines()]

    found = compare(BASE, trials=1, seeds=0, metric=metric)
    assert (found["winner"], len(set(asked())), len(trainers)) == (None, 1, 2)
    assert "0.250 on validation" in Path(found["page"]).read_text()
    compare(BASE, trials=1, seeds=1, metric=metric)
    assert (len(set(asked())), asked()[0] & asked()[-1], len(trainers)) == (2, set(), 4)


@pytest.mark.slow
def test_a_judge_that_compares_gives_a_win_rate_and_its_key_is_not_stored(stand_in):
    stand_in.reply = lambda body: "[[C]]"
    judge = {"name": "llm_compare", "base_url": stand_in.url, "model": "m", "api_key": "sk-hush"}
    secret = BASE | {"hub_token": "sk-hush", "pad_token": "<unk>"}
    found = compare(secret, ["stock", "groups"], **ONE_SETTING, judge=judge, max_new_tokens=3)
    assert yaml.safe_load(Path(found["arms"]["stock"]["config"]).read_text())["pad_token"] == "<unk>"
    assert (found["metric"], found["arms"]["groups"]["by_seed"]) == ("win_rate", [0.5, 0.5])
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"sk-hush" in path.read_bytes()]


@pytest.mark.slow
def test_ranked_data_is_split_once_however_the_arms_pair_it(trainers):
    Path("lists.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in tiny.rankings(10)))
    arms = ["stock", "stock_best_worst", "stock_all_pairs", "config"]
    compare(BASE | {"dataset_name": "lists.jsonl", "groups": True}, arms, trials=1, seeds=1)
    assert len({frozenset(trainer.train_dataset["prompt"]) for trainer in trainers}) == 1
    balanced, best_worst, every, lists = (len(trainer.train_dataset) for trainer in trainers[:4])
    assert lists == best_worst == 6 < balanced < every


def test_nulls_are_unset_and_the_search_covers_every_arms_own_settings():
    nulls = dict.fromkeys(("judge", "temperature", "max_new_tokens", "test_size"))
    found = compare(BASE | nulls, ["stock", {"slow": {"learning_rate": 1e-6}}], dry_run=True)
    assert (found["metric"], found["search"]["learning_rate"]) == ("accuracy", [1e-7, 1e-2])


@pytest.mark.slow
def test_runs_are_not_reused_after_the_judges_weights_change(trainers):
    for seed in (0, 0, 1):
        tiny.model(seed=seed, auto=AutoModelForSequenceClassification, num_labels=1).save_pretrained("judge")
        tiny.tokenizer().save_pretrained("judge")
        compare(BASE | {"max_steps": 1}, trials=1, seeds=1, judge="judge", max_new_tokens=2)
    assert len(trainers) == 8


def test_a_dry_run_estimates_and_trains_nothing(curri, trainers):
    few, many = (curri("compare", "--config", "run.yaml", "--dry_run", "--trials", n)["estimate"] for n in (1, 9))
    assert (few["runs"], many["runs"], trainers, Path("out").exists()) == (12, 28, [], False)
    assert 0 < few["seconds"] < many["seconds"]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"arms": ["stock"]}, "two arms or more"),
        ({}, {"arms": ["stok", "config"]}, "Did you mean 'stock'"),
        ({}, {"arms": ["stock", {"other": {"dataset_name": "ranked.csv"}}]}, "changes dataset_name"),
        ({}, {"arms": ["stock", {"../up": {}}]}, "cannot name an arm"),
        ({}, {"arms": ["stock", {"typo": {"lerning_rate": 1}}]}, "no flag --lerning_rate"),
        ({}, {"arms": ["stock", {"bad": {"ordering": "nope"}}]}, "nope"),
        ({}, {"search": {"lr": [1, 2]}}, "search='lr'"),
        ({}, {"search": {"beta": [0, 1]}}, "beta"),
        ({}, {"devices": [99]}, "no device 99"),
        ({}, {"max_new_tokens": 5}, "there is no judge"),
        ({}, {"seeds": -1}, "seeds"),
        ({}, {"metric": "tests.tiny:nope"}, "cannot be imported"),
        ({}, {"metric": "tests.tiny:EOS"}, "not a function"),
        ({}, {"metric": len, "judge": tiny.likes_a}, "Remove one"),
        ({"nproc_per_node": 2}, {}, "one device"),
        ({"test_size": 0.5}, {}, "test_size"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(trainers, changes, options, message):
    with pytest.raises(CurriError, match=message):
        compare(BASE | changes, **options)
    assert trainers == []


def closeness(model, tokenizer, prompts):
    """Best at the start."""
    ids = tokenizer("t0 a b c").input_ids
    return [-(tiny.plain_logits(model, ids) - tiny.plain_logits(tiny.model(), ids)).norm().item()] * len(prompts)


@pytest.mark.slow
def test_no_arm_wins_if_all_are_worse_than_the_start():
    arms = {"slow": {"learning_rate": 1e-3}, "fast": {"learning_rate": 4e-3}}
    many.pairs(66).to_json("pairs.jsonl")
    result = compare(BASE | {"test_size": 0.3}, arms, metric=closeness, trials=1, seeds=4)
    assert (result["winner"], result["start"]["mean"]) == (None, 0)
    assert result["verdict"].startswith("No arm beats the initial model: the best, slow, is worse")
    assert not Path("out/_compare/winner.yaml").exists()


def test_filters_leave_the_test_split_whole_and_few_prompts_are_called_that():
    with pytest.warns(CurriWarning, match="too little data: 10 test prompts"):
        found = compare(BASE | {"filters": [{"name": "score_gap", "least": 3}]}, dry_run=True)
    assert found["prompts"] == {"training": 28, "validation": 10, "test": 10}


@pytest.mark.slow
def test_an_edited_metric_is_measured_again(trainers, tmp_path, monkeypatch):
    def run(value):
        Path("my_metric.py").write_text(
            f"def metric(model, tokenizer, prompts):\n    return [{value}] * len(prompts)\n"
        )
        sys.modules.pop("my_metric", None)
        return compare(BASE, metric="my_metric:metric", trials=1, seeds=0)["arms"]["stock"]["validation"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert [(run(value), len(trainers)) for value in (1, 1, 2)] == [(1, 2), (1, 2), (2, 4)]


@pytest.mark.slow
def test_an_interrupted_run_goes_on_from_its_checkpoint(monkeypatch):
    def interrupt_once(referee, args, state, control, **kwargs):
        steps.append(state.global_step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        on_step_end(referee, args, state, control)

    options, steps, on_step_end = {"trials": 1, "seeds": 0, "metric": closeness}, [], Referee.on_step_end
    unbroken = compare(BASE, output_dir="unbroken", **options)
    monkeypatch.setattr(Referee, "on_step_end", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        compare(BASE, **options)
    assert compare(BASE, **options)["arms"]["stock"]["trials"] == unbroken["arms"]["stock"]["trials"]
    assert steps[:7] == [1, 2, 3, 4, 5, 5, 6]
    assert not list(Path("out").rglob("checkpoint-*"))


@pytest.mark.parametrize("no_health", [False, True])
@pytest.mark.slow
def test_with_no_health_a_degenerate_run_still_counts(no_health):
    found = compare(BASE | {"learning_rate": 0.3, "no_health": no_health}, trials=1, seeds=1)["arms"]["stock"]
    assert found["degenerate"] != no_health


@pytest.mark.parametrize("judge", [None, tiny.likes_a])
@pytest.mark.slow
def test_it_measures_what_evaluate_does(judge, trainers):
    settings = BASE | {"dataset_name": "ranked.csv", "test_size": 0.34}
    found = compare(settings, trials=1, seeds=1, judge=judge, max_new_tokens=judge and 4)["arms"]["config"]["mean"]
    trained = trainers[-1]
    test = split_by_prompt(Arm("config", settings)).test.rows
    options = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 4, "grid": (1, 1), "seed": trained.args.seed}
    result = evaluate(trained.model, "model", test, judge, **options)
    assert found == pytest.approx(result["reward"]["model"] if judge else result["preference_accuracy"]["rate"])


@pytest.mark.slow
def test_an_arm_with_a_kl_target_has_the_epochs_of_curri_train(curri):
    given = {name: value for name, value in BASE.items() if name not in ("num_train_epochs", "groups", "prompt_scorer")}
    Path("run.yaml").write_text(yaml.safe_dump(given | {"per_device_train_batch_size": 64}))
    curri("compare", "--config", "run.yaml", "--arms", "config", "target_kl", "--trials", 1, "--seeds", 0)
    tuned = (yaml.safe_load(Path(f"out/_compare/{arm}.yaml").read_text()) for arm in ("config", "target_kl"))
    assert [each["num_train_epochs"] for each in tuned] == [1, 8]


@pytest.mark.slow
def test_an_arm_with_a_kl_target_is_not_searched_and_names_the_rate_that_it_found(curri, trainers):
    Path("run.yaml").write_text(yaml.safe_dump(BASE | {"logging_steps": 1}))
    found = curri("compare", "--config", "run.yaml", "--arms", "config", "target_kl", "--trials", 2, "--seeds", 1)
    assert [len(arm["trials"]) for arm in found["arms"].values()] == [2, 1]
    assert len(trainers) == found["estimate"]["runs"] == 5
    total = sum(tiny.logged(trainers[1], "learning_rate"))
    assert found["arms"]["target_kl"]["parameters"]["learning_rate"] == pytest.approx(total / 3.5, rel=0.05)
