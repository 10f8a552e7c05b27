import csv
import json

import pytest

from curri_plugins.cli.main import main
from tests import tiny


@pytest.fixture
def curri(tmp_path, monkeypatch, capsys):
    """Runs a command with --json, in a folder that holds `model` and `ranked.csv`. It returns the result."""
    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    with (tmp_path / "ranked.csv").open("w", newline="") as file:
        rows = [
            (row["prompt"], *both)
            for row in tiny.rankings(12)
            for both in zip(row["responses"], row["scores"], strict=True)
        ]
        csv.writer(file).writerows([("prompt", "response", "score"), *rows])

    def run(*argv, status=0):
        capsys.readouterr()
        found = main([*map(str, argv), "--json"])
        printed = capsys.readouterr()
        assert found == status, printed.err[-1000:]
        return printed.err.splitlines()[-1] if status else json.loads(printed.out)

    return run
