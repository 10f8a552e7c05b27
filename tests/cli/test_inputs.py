"""The commands read one file alike, refuse what they do not know, and evaluate what they are asked to."""

import argparse
import json
import re
import shutil
import statistics
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from datasets import Dataset, IterableDataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from curri_plugins import CurriError, load_preferences
from curri_plugins.recipes import builder, inputs
from tests import tiny
from tests.data.test_layouts import SAMPLES

QUICK = ["--prompt_scorer", "length", "--reference_policy", "fixed", "--max_steps", 2, "--learning_rate", 0.01]


def train(curri, data="ranked.csv", *flags, model="model", out="out", **more):
    return curri(
        "train", "--model_name_or_path", model, "--dataset_name", data, "--output_dir", out, *QUICK, *flags, **more
    )


def evaluate(curri, *argv):
    return curri("evaluate", *argv, "--max_new_tokens", 3, "--grid", 1, 1)


def test_a_file_and_its_folder_give_every_command_the_same_rows(curri):
    tiny.pairs(6, system=["h"] * 6, score_chosen=[0.0, *[1.0] * 5]).to_json("folder/pairs.jsonl")
    expected = list(load_preferences("folder/pairs.jsonl"))
    assert (len(expected), expected[0]["prompt"][0]) == (5, {"role": "system", "content": "h"})
    for source in ("folder/pairs.jsonl", "folder"):
        assert curri("plan", source)["rows"] == len(expected)
        curri("score", source, "--model", "model", "--prompt_scorer", "length", "--output", "scored.jsonl")
        assert [row["prompt"] for row in tiny.lines(Path("scored.jsonl"))] == [row["prompt"] for row in expected]
        train(curri, source)
        assert tiny.plan("out")["traversals"][0]["rows"] == len(expected)
        assert all(
            row["prompt"][0] == expected[0]["prompt"][0] for row in tiny.lines(Path("out/_curri/examples.jsonl"))
        )
        assert evaluate(curri, "out", source)["preference_accuracy"]["count"] == len(expected)


TYPED = "Prompt;Chosen;Rejected;score_chosen;score_rejected\n007;NA;1.50;2,5;1\n008;None;01;3;1\n009;a;b;1;1\n"
TYPED_PAIRS = [("007", "NA", "1.50"), ("008", "None", "01")]


def read(name, streaming, **options):
    return inputs.read_data(str(name), "train", argparse.Namespace(has_max_steps=True, **options), streaming=streaming)


@pytest.mark.parametrize("name", ["folder/train.csv", "folder", "saved"])
def test_streaming_a_file_or_a_folder_keeps_its_cells_as_typed(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.csv").write_text(TYPED)
    load_preferences(tmp_path / "folder").save_to_disk(tmp_path / "saved")
    stream = read(tmp_path / name, True)
    assert isinstance(stream, IterableDataset)
    assert [(row["prompt"], row["chosen"], row["rejected"]) for row in stream] == TYPED_PAIRS
    assert list(stream) == list(read(tmp_path / name, False))


@pytest.mark.parametrize("options", [{}, {"no_groups": True}, {"chat": True}], ids=str)
@pytest.mark.matrix
def test_every_sample_file_gives_the_same_rows_or_the_same_error_as_a_stream(options):
    def outcome(path, streaming):
        try:
            return list(read(path, streaming, **options))
        except CurriError as error:
            return str(error)

    for path in sorted(SAMPLES.iterdir()):
        assert outcome(path, True) == outcome(path, False), path.name


def test_a_streamed_file_is_read_only_as_far_as_needed(tmp_path):
    row = json.dumps({"prompt": "p", "chosen": "a", "rejected": "b"})
    (tmp_path / "data.jsonl").write_text(f"{row}\n" * 1100 + "broken\n")
    stream = read(tmp_path / "data.jsonl", True)
    assert next(iter(stream))["chosen"] == "a"
    with pytest.raises(CurriError, match="line 1101 is not valid JSON"):
        list(stream)


def test_a_stream_from_the_hub_loses_its_ties_as_the_whole_dataset_does(monkeypatch):
    pairs = tiny.pairs(4, score_chosen=[0.0, 1.0, 1.0, 1.0])

    def load_dataset(path, name, streaming):
        return {"train": pairs.to_iterable_dataset() if streaming else pairs}

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    stream = read("someone/data", True)
    assert isinstance(stream, IterableDataset)
    assert list(stream) == list(read("someone/data", False))
    assert len(list(stream)) == 3


def test_a_method_that_needs_all_rows_reads_the_stream_whole_and_says_so(capsys):
    assert isinstance(read(SAMPLES / "winner.jsonl", True, curriculum=True), Dataset)
    assert "The data was read in full" in capsys.readouterr().out


def test_a_single_file_has_no_dataset_config():
    with pytest.raises(CurriError, match="--dataset_config other has no effect"):
        inputs.read_data(str(SAMPLES / "winner.jsonl"), None, argparse.Namespace(), config="other")


@pytest.mark.parametrize("flags", [[], ["--no_groups"]], ids=str)
@pytest.mark.matrix
def test_a_streamed_csv_is_trained_on(curri, flags):
    tiny.pairs(8).to_csv("pairs.csv", sep=";")
    settings = ["--dataset_streaming", "--max_steps", 3, "--per_device_train_batch_size", 4, "--learning_rate", 0.01]
    result = curri(
        "train",
        "--model_name_or_path",
        "model",
        "--dataset_name",
        "pairs.csv",
        "--output_dir",
        "out",
        *settings,
        *flags,
    )
    assert result["summary"][0] == "Trained on a stream, for 3 steps."
    assert evaluate(curri, "out", "pairs.csv")["preference_accuracy"]["rate"] > 0.8


def test_every_command_takes_an_encoding(curri):
    data = [SAMPLES / "windows_1252.csv", "--encoding", "cp1252"]
    train(curri, *data)
    assert curri("plan", *data)["rows"] == evaluate(curri, "out", *data)["prompts"] == 1
    assert curri("score", *data, "--model", "model", "--prompt_scorer", "length")["rows"] == 1


ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 11))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("num_train_epoch: 1", "Did you mean 'num_train_epochs'"),
        ("gird: [2, 2]", "Did you mean 'grid'"),
        ("no_packing: 'false'", "must be true or false"),
        pytest.param(ALIASES, "nested aliases", id="aliases"),
    ],
)
@pytest.mark.parametrize("command", ["plan", "train"])
def test_a_slip_in_the_configuration_is_refused(curri, command, line, message):
    Path("run.yaml").write_text(f"dataset_name: ranked.csv\n{line}\n")
    assert message in curri(command, "--config", "run.yaml", status=2)


def test_a_key_of_digits_is_sent_as_typed_and_stored_nowhere(curri, stand_in):
    Path("run.yaml").write_text(f"judge: {{name: llm_score, base_url: '{stand_in.url}', api_key: 0123456701}}")
    train(curri, "ranked.csv", "--config", "run.yaml", "--max_new_tokens", 2, "--save_steps", 1)
    curri("report", "out")
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert [text for text in (b"api_key", b"123456701", str(0o123456701).encode()) if text in stored] == []
    assert stand_in.authorization == "Bearer 0123456701"


def test_the_data_seed_alone_picks_the_held_out_prompts(curri):
    def held_out(*seeds):
        train(curri, "ranked.csv", "--test_size", 0.25, *seeds)
        rows = curri("plan", "ranked.csv", "--test_size", 0.25, *seeds)["rows"]
        assert rows == tiny.plan("out")["traversals"][0]["rows"]
        return [row["prompt"] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))]

    first = held_out("--seed", 1, "--data_seed", 7)
    assert first == held_out("--seed", 2, "--data_seed", 7) != held_out("--seed", 2, "--data_seed", 8)


def test_a_refused_run_leaves_the_held_out_rows(curri):
    train(curri, "ranked.csv", "--test_size", 0.25, "--save_steps", 1)
    before = Path("out/_curri/held_out.jsonl").read_text()
    train(curri, "ranked.csv", "--test_size", 0.5, "--resume_from_checkpoint", "out/checkpoint-1", status=2)
    assert Path("out/_curri/held_out.jsonl").read_text() == before


def test_a_template_that_refuses_a_system_turn_gives_one_line(curri):
    tiny.tokenizer(chat_template=tiny.NO_SYSTEM_TEMPLATE).save_pretrained("model")
    data = SAMPLES / "system_implicit_prompt.jsonl"
    assert "chat template refuses a conversation: No system" in train(curri, data, status=2)
    assert "chat template refuses" in curri("plan", data, "--model", "model", status=2)


def test_an_adapter_is_trained_further_and_is_the_baseline(curri):
    lora = tiny.lora(init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained("model"), lora).save_pretrained("adapter")
    assert curri("plan", "ranked.csv", "--model", "adapter", "--prompt_scorer", "length")["rows"] == 12
    train(curri, "ranked.csv", "--learning_rate", 0, "--test_size", 0.25, model="adapter")
    found = evaluate(curri, "out")
    assert (found["baseline"], found["kl"]["per_token"]) == ("adapter", pytest.approx(0, abs=1e-6))
    assert evaluate(curri, "out", "--baseline", "model")["kl"]["per_token"] > 0.01


@pytest.mark.parametrize(("processes", "given"), [(1, {}), (2, {"device_map": None})])
def test_in_a_distributed_run_an_adapters_base_is_not_spread_over_the_devices(curri, monkeypatch, processes, given):
    get_peft_model(AutoModelForCausalLM.from_pretrained("model"), tiny.lora()).save_pretrained("adapter")
    monkeypatch.setattr(builder, "create_model_from_path", load := mock.Mock(wraps=builder.create_model_from_path))
    args = SimpleNamespace(model_init_kwargs={"revision": None}, world_size=processes, deepspeed=None)
    builder._load_adapter(SimpleNamespace(model_name_or_path="adapter", use_peft=False), "model", args)
    load.assert_called_once_with("model", revision=None, **given)


def test_two_runs_are_each_measured_against_their_start(curri):
    tiny.pairs(12).to_json("pairs.jsonl")
    tiny.pairs(12).select_columns(["prompt", "chosen", "rejected"]).rename_columns(
        {"chosen": "rejected", "rejected": "chosen"}
    ).to_json("flipped.jsonl")
    train(curri, "pairs.jsonl", out="good")
    train(curri, "flipped.jsonl", out="bad")
    good, bad = (evaluate(curri, run, "pairs.jsonl")["preference_accuracy"]["rate"] for run in ("good", "bad"))
    found = evaluate(curri, "bad", "pairs.jsonl", "--baseline", "good")
    assert (found["preference_accuracy"]["rate"], found["baseline_preference_accuracy"]["rate"]) == (bad, good)
    difference = found["preference_accuracy_difference"]
    assert difference["interval"][0] <= difference["mean"] == pytest.approx(bad - good)
    assert difference["interval"][1] < 0
    shutil.copytree("model", "copy")
    assert "baseline_preference_accuracy" not in evaluate(curri, "good", "pairs.jsonl", "--baseline", "copy")
    assert "difference in accuracy" in Path(curri("report", "bad")["report"]).read_text()


def test_a_stock_lora_run_is_measured_against_its_base(curri):
    stock = tiny.trainer("stock", policy=AutoModelForCausalLM.from_pretrained("model"), peft=tiny.lora())
    stock.train(), stock.save_model()
    found = evaluate(curri, "stock", "ranked.csv")
    assert (found["baseline"], len(found["samples"])) == ("model", 8)
    assert found["kl"]["per_token"] > 0


def test_prompts_that_were_trained_on_are_counted(curri):
    train(curri, "ranked.csv", "--test_size", 0.25, "--chat")
    assert "trained_on" not in evaluate(curri, "out")
    assert evaluate(curri, "out", "ranked.csv")["trained_on"] == {"model": 9}
    Path("other.json").write_text(json.dumps([{"prompt": "h h"}]))
    assert "trained_on" not in evaluate(curri, "out", "other.json")


def test_a_report_of_our_run_and_a_stock_one_has_their_settings_and_paired_difference(curri):
    train(curri, "ranked.csv", "--test_size", 0.5, "--learning_rate", 0.01)
    schedule = {"learning_rate": 3e-3, "warmup_steps": 2, "logging_steps": 4, "beta": 0.25}
    stock = tiny.trainer("stock", policy=AutoModelForCausalLM.from_pretrained("model"), **schedule)
    stock.train()
    stock.save_model()
    options = ("out/_curri/held_out.jsonl", "--baseline", "model", "--max_new_tokens", 2, "--grid", 1, 1)
    ours, theirs = (curri("evaluate", run, *options)["preference_accuracy"]["by_prompt"] for run in ("out", "stock"))
    difference = 100 * statistics.fmean(theirs[prompt] - ours[prompt] for prompt in ours)
    page = Path(curri("report", "out", "stock")["report"]).read_text()
    assert re.search(rf'from out">{re.escape(f"{difference:+.1f}")} points \(.* paired over 6 prompts', page)
    assert 'learning rate">3e-3</td><td data-title="β">0.25<' in page
