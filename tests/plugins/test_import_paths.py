"""A plugin that is written as the manual writes it works as `module:function`, registered or not."""

import re
import sys
from pathlib import Path

import pytest

from curri_plugins import CurriError, testing
from curri_plugins.cli.main import main
from curri_plugins.plugins.registry import KINDS, Entry, catalogue
from curri_plugins.plugins.resolve import resolve
from tests import tiny

MANUAL = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text().partition("## The kinds")[2]
EXAMPLES = dict(re.findall(r"testing\.check_(\w+)\((\w+)", MANUAL))


@pytest.fixture
def module(tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    extra = "def characters(rows, context, times=1):\n    return [times * len(row['prompt']) for row in rows]\n"
    (tmp_path / "mine.py").write_text(re.sub(r"^testing\..*", "", code, flags=re.MULTILINE) + extra)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(module, monkeypatch, kind):
    path = f"mine:{EXAMPLES[kind]}"
    monkeypatch.setattr(catalogue(), "entries", [*catalogue().entries, Entry(kind, "named", path, "mine", "1")])
    records = [[{"task": "Greet me.", "draft": "Helo.", "edited": "Hello."}]] if kind == "reader" else []
    for spec in (path, "named"):
        getattr(testing, f"check_{kind}")(spec, *records)
        assert resolve(kind, spec).name in (spec, EXAMPLES[kind])


def test_a_functions_keywords_are_its_options(module):
    assert resolve("prompt_scorer", {"name": "mine:characters", "times": 3}).instance([{"prompt": "ab"}], None) == [6]
    with pytest.raises(CurriError, match="no option 'tims'"):
        resolve("prompt_scorer", {"name": "mine:characters", "tims": 3})
    with pytest.raises(CurriError, match="cannot be imported as module:function"):
        resolve("ordering", "mine:absent")


def test_a_scorer_that_needs_no_model_asks_for_none(module, tmp_path, capsys):
    tiny.pairs(8).to_json(data := tmp_path / "data.jsonl")
    score = ["score", str(data), "--output", str(tmp_path / "scored.jsonl"), "--prompt_scorer"]
    assert main([*score, "mine:characters"]) == 0
    assert [row["prompt_complexity"] for row in tiny.lines(tmp_path / "scored.jsonl")] == [*map(len, tiny.prompts(8))]
    assert main([*score, "mine:prompt_tokens"]) == 2
    assert "--model" in capsys.readouterr().err
