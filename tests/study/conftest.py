import pytest

from benchmarks.study import solvable


@pytest.fixture(autouse=True)
def short_imitation(monkeypatch):
    monkeypatch.setattr(solvable, "_IMITATION_STEPS", 8)
