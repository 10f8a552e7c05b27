"""`curri plan --output`."""

import json
from pathlib import Path

import pytest
from datasets import load_dataset

from curri_plugins import load_preferences
from tests import tiny

PLAN = "--model model --prompt_scorer length --per_device_train_batch_size 4"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def say(role, content):
    return {"role": role, "content": content}


def write(*rows):
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "pairs.jsonl"


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.matrix
def test_stock_trl_on_the_file_sees_what_curri_train_does(curri, monkeypatch, epochs):
    from curri_plugins.recipes import builder

    written = curri(
        "plan", "ranked.csv", *PLAN.split(), "--output", "out.jsonl", *["--num_train_epochs", 3] * (epochs > 1)
    )
    assert "train_sampling_strategy='sequential'" in written["output"]["settings"]
    rows = load_dataset("json", data_files="out.jsonl", split="train")
    stock = tiny.trainer("stock", data=rows, per_device_train_batch_size=4, train_sampling_strategy="sequential")
    watches, build = [tiny.Watch(stock)], builder.build_trainer
    stock.train()
    monkeypatch.setattr(
        builder, "build_trainer", lambda *args: watches.append(tiny.Watch(made := build(*args))) or made
    )
    flags = [*PLAN.replace("--model", "--model_name_or_path").split(), "--num_train_epochs", epochs, "--no_health"]
    curri("train", "--dataset_name", "ranked.csv", "--output_dir", "out", "--no_groups", *flags)
    assert watches[0].batches == watches[1].batches
    assert len(rows) == written["output"]["pairs"] == 36 * epochs


def test_the_pairs_are_cleaned(curri):
    good = list(tiny.pairs(4))
    flipped = good[1] | {"chosen": good[1]["rejected"], "rejected": good[1]["chosen"]}
    write(*good, good[0], flipped | {"score_chosen": 9.0}, good[2] | {"chosen": " "})
    curri("plan", "pairs.jsonl", "--output", "out.parquet")
    assert sorted(load_preferences("out.parquet")["prompt"]) == [good[number]["prompt"] for number in (0, 2, 3)]


@pytest.mark.parametrize(
    ("layout", "setting"),
    [
        ("trl", "sequential"),
        ("llama_factory", "disable_shuffling: true"),
        ("ms_swift", "--train_dataloader_shuffle false"),
        ("openrlhf", "--data.apply_chat_template"),
    ],
)
def test_every_layout_reads_back_as_the_same_pairs_in_the_same_order(curri, layout, setting):
    earlier = [say("system", "c"), say("user", "d"), say("assistant", "e")]
    write(*(row | {"prompt": [*earlier, say("user", row["prompt"])]} for row in tiny.pairs(6)))
    curri("plan", "pairs.jsonl", "--output", "trl.jsonl")
    assert setting in curri("plan", "pairs.jsonl", "--output", "to/x.jsonl", "--layout", layout)["output"]["settings"]
    found, expected = (load_preferences(name)[:] for name in ("to/x.jsonl", "trl.jsonl"))
    assert [found[name] for name in ("prompt", "chosen", "rejected")] == [
        expected[name] for name in ("prompt", "chosen", "rejected")
    ]


def test_llama_factory_gets_tool_calls_and_an_entry_beside_the_others(curri):
    Path("dataset_info.json").write_text('{"mine": {"file_name": "mine.json"}}')
    prompt = [say("user", "a"), say("assistant", "") | {"tool_calls": [CALL]}, say("tool", "b")]
    tools = [{"type": "function", "function": {"name": "f"}}]
    write({"prompt": prompt, "chosen": [say("assistant", "c")], "rejected": [say("assistant", "d")], "tools": tools})
    curri("plan", "pairs.jsonl", "--output", "x.jsonl", "--layout", "llama_factory")
    (row,) = tiny.lines(Path("x.jsonl"))
    assert [turn["from"] for turn in row["conversations"]] == ["human", "function_call", "observation"]
    assert (json.loads(row["conversations"][1]["value"]), json.loads(row["tools"])) == (
        CALL["function"],
        [{"name": "f"}],
    )
    listing = json.loads(Path("dataset_info.json").read_text())
    assert (list(listing), listing["x"]["ranking"]) == (["mine", "x"], True)
    assert "another dataset" in curri(
        "plan", "ranked.csv", "--output", "mine.jsonl", "--layout", "llama_factory", status=2
    )
    assert "no place for tools" in curri("plan", "pairs.jsonl", "--output", "y.jsonl", "--layout", "openrlhf", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output pairs.jsonl", "never overwritten"),
        ("--output x.csv", "must be a .jsonl"),
        ("--layout openrlhf", "no effect without --output"),
        ("--output x.jsonl --layout llamafactory", "Did you mean 'llama_factory'"),
        ("--output x.jsonl --groups", "not groups"),
        ("--output x.jsonl --layout llama_factory", "turns that alternate"),
    ],
)
def test_refusals(curri, flags, message):
    write({"prompt": [say("user", "a"), say("user", "b")], "chosen": "c", "rejected": "d"})
    assert message in curri("plan", "pairs.jsonl", *flags.split(), status=2)
    assert not Path("x.jsonl").exists()


def test_no_row_is_left_out_for_a_limit_that_was_not_given(curri):
    write(
        *tiny.pairs(2), {"prompt": "a " * 1100, "chosen": "b", "rejected": "c", "score_chosen": 1, "score_rejected": 0}
    )
    assert curri("plan", "pairs.jsonl", *PLAN.split(), "--output", "x.jsonl")["output"]["pairs"] == 3


def test_a_transcript_is_refused_for_a_trainer_that_applies_a_template(curri):
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    write({"chosen": f"{start} d", "rejected": f"{start} e"})
    assert "as one turn" in curri("plan", "pairs.jsonl", "--output", "x.jsonl", "--layout", "ms_swift", status=2)
