"""What `curri plan` and `curri train` say of the data, and of the cost."""

import json
from pathlib import Path

import pytest

from curri_plugins.cli.main import main
from curri_plugins.curriculum import margin
from tests import tiny

CONFIG = """
model_name_or_path: model
dataset_name: pairs.jsonl
output_dir: out
per_device_train_batch_size: 4
num_train_epochs: 1
learning_rate: 1e-3
logging_steps: 1
prompt_scorer: length
reference_policy: fixed
grid: [2, 2]
"""


@pytest.fixture
def rows(curri):
    rows = [row | {side: f"{row[side]} " for side in ("chosen", "rejected")} for row in tiny.pairs(16)]
    Path("pairs.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in [*rows, rows[0], rows[1] | {"rejected": " "}])
    )
    Path("run.yaml").write_text(f"{CONFIG}max_length: 7")
    return rows


@pytest.mark.parametrize("command", ["plan", "train"])
def test_serious_findings_are_printed_unless_a_filter_drops_them(rows, capsys, command):
    assert main([command, "--config", "run.yaml"]) == 0
    printed = capsys.readouterr().err
    assert "1 of the 18 rows: copy of an earlier row, as at pairs.jsonl, line 17" in printed
    assert "1 of the 18 rows: empty response" in printed
    assert "rows are cut at max_length=7" in printed
    assert main([command, "--config", "run.yaml", "--filters", "duplicate", "empty"]) == 0
    assert "of the 18 rows" not in capsys.readouterr().err


def test_a_test_split_that_is_trained_on_is_reported(rows, capsys):
    for split, some in (("train", range(8)), ("test", range(6, 10))):
        tiny.pairs(10).select(some).to_json(f"folder/{split}.jsonl")
    assert main(["train", "--config", "run.yaml", "--dataset_name", "folder", "--eval_strategy", "epoch"]) == 0
    assert "2 of the 4 evaluation rows have a prompt that is also trained on" in capsys.readouterr().err


def test_the_plan_counts_the_rows_and_scores_that_training_will(curri, rows, monkeypatch):
    Path("run.yaml").write_text(
        f"{CONFIG}max_length: 7\nfilters: [duplicate]\npair_scorer: held_out_margin\ndrop_hardest: 0.25"
    )
    planned = curri("plan", "--config", "run.yaml")
    monkeypatch.setattr(margin, "response_log_probs", None)  # It is all in the cache.
    curri("train", "--config", "run.yaml")
    (followed,) = tiny.plan("out")["traversals"]
    assert {name: planned[name] for name in followed.keys() - {"round"}} | {"round": None} == followed
    assert planned["dropped"]["rows"] == planned["rows"] // 4


@pytest.mark.parametrize("more", ["", "groups: true", "no_packing: true"])
@pytest.mark.matrix
def test_the_plan_counts_the_tokens_that_reach_the_model(curri, monkeypatch, more):
    Path("run.yaml").write_text(
        f"{CONFIG.replace('pairs.jsonl', 'ranked.csv')}pairs: best_worst\npad_to_multiple_of: 1\n{more}"
    )
    found, tokens = curri("plan", "--config", "run.yaml")["estimates"], []
    stock = type(tiny.model().get_input_embeddings()).forward

    def counted(self, ids):
        output = stock(self, ids)
        tokens.append(ids.numel() * output.requires_grad)
        return output

    monkeypatch.setattr("torch.nn.Embedding.forward", counted)
    curri("train", "--config", "run.yaml")
    assert found["training"]["tokens"] == sum(tokens)
    assert found["training"]["seconds"] > 0 < found["training"]["memory_gb"]


def test_the_cost_of_scoring_is_that_of_its_samples(curri, rows):
    scorer = "{name: perplexity_spread, samples: 3, max_new_tokens: 2}"
    found = curri("plan", "pairs.jsonl", "--model", "model", "--prompt_scorer", scorer)["estimates"]["scoring"]
    assert found["tokens"] == sum(len(row["prompt"].split()) + 6 for row in rows)


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_saved_model_keeps_its_cache_setting_and_its_card_names_it(curri, rows, use_cache):
    tiny.model(use_cache=use_cache).save_pretrained("model")
    curri("train", "--config", "run.yaml", "--max_steps", 1)
    for folder in ("out", "out/checkpoint-1"):
        assert json.loads(Path(folder, "config.json").read_text())["use_cache"] is use_cache
    assert 'model="out"' in Path("out/README.md").read_text()
