import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from curri_plugins import CurriWarning, load_preferences, testing
from curri_plugins.cli.main import main
from curri_plugins.plugins.registry import KINDS, catalogue
from tests import scenarios, tiny

EXAMPLES = Path(__file__).resolve().parents[2] / "integration_examples"
_NAMES = "surprise likelihood_gap snake highest_loss doubling bold most_wrong retrying variety best_of duel shouting"
NAMES = dict(zip(KINDS, _NAMES.split(), strict=True))
DUELS = [{"task": prompt, "left": " a b", "right": " c", "winner": "left"} for prompt in tiny.prompts(8)]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    subprocess.run([*pip, "--target", tmp_path / "site", EXAMPLES / "example_plugin"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    catalogue.cache_clear()
    yield
    catalogue.cache_clear()
    sys.modules.pop("curri_example_plugin")


@pytest.mark.usefixtures("installed")
@pytest.mark.slow
def test_an_installed_plugin_of_each_kind_is_listed_checked_and_trained_with(tmp_path, capsys):
    assert main(["plugins", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["plugins"]
    for kind, name in NAMES.items():
        assert {"name": name, "package": "curri-example-plugin"} in listed[kind]
        getattr(testing, f"check_{kind}")(name, *([DUELS] if kind == "reader" else []))

    others = [{**DUELS[0], "winner": "neither"}, {**DUELS[0], "left": " NO"}]
    with pytest.warns(CurriWarning, match="1 draws; 1 responses in capitals"):
        data = load_preferences([*DUELS, *others], filters=[NAMES["filter"]])
    picking = scenarios.build(
        tmp_path, rows=4, plugins={"pair_picker": NAMES["pair_picker"], "prompt_scorer": "length"}
    )
    assert picking.train().global_step == 2
    grouped = scenarios.build(tmp_path, rows=4, plugins={"loss": NAMES["loss"], "prompt_scorer": "length"})
    assert grouped.train().global_step == 2
    online = {kind: name for kind, name in NAMES.items() if kind not in ("pair_picker", "loss")}
    unbroken = scenarios.build(
        tmp_path, online=True, data=data, plugins=online, save_strategy="steps", save_steps=1, max_steps=6
    )
    unbroken.train()
    assert [loss == pytest.approx(math.log(2)) for loss in tiny.logged(unbroken)] == [True, False] * 3
    assert {
        tuple(pair[side]["source"]) for pair in tiny.round_pairs(tmp_path, 2) for side in ("chosen", "rejected")
    } == {(1, 0), (2, -1)}
    resumed = scenarios.build(tmp_path, online=True, data=data, plugins=online, max_steps=6)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert scenarios.comparable(resumed) == scenarios.comparable(unbroken)


def test_accelerate_reads_the_shipped_configurations():
    kinds = {load_config_from_file(str(path)).distributed_type.value for path in (EXAMPLES / "accelerate").iterdir()}
    assert kinds == {"MULTI_GPU", "FSDP", "DEEPSPEED"}
