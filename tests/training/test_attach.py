"""A callback in a trainer's list finds that trainer, and no other."""

import pytest
from transformers import TrainerCallback
from trl import DPOTrainer

from curri_plugins import CurriError, GroupCallback, PackingCallback, ReferenceUpdateCallback, attach
from tests import scenarios, tiny


def callbacks(every=2):
    return [GroupCallback(), PackingCallback(), ReferenceUpdateCallback("interval", every=every)]


def history(trainer):
    trainer.train()
    return scenarios.comparable(trainer)


def attached(folder, every=2, **settings):
    return history(attach(tiny.trainer(folder, **settings), *callbacks(every)))


class Subclass(DPOTrainer):
    def __init__(self, *args, **kwargs):
        self._build(*args, **kwargs)
        self.trained = 0

    def _build(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def train(self, *args, **kwargs):
        self.trained += 1
        return super().train(*args, **kwargs)


def test_in_a_subclass(tmp_path):
    trainer = tiny.trainer(tmp_path, *callbacks(), kind=Subclass)
    assert (history(trainer), trainer.trained) == (attached(tmp_path), 1)


def test_with_two_trainers_alive(tmp_path):
    first, second = (tiny.trainer(tmp_path / str(every), *callbacks(every)) for every in (2, 3))
    assert [history(first), history(second)] == [attached(tmp_path, 2), attached(tmp_path, 3)]


@pytest.mark.parametrize("event", ["on_init_end", "on_step_end"])
def test_in_a_trainer_that_is_built_inside_anothers_callback(tmp_path, event):
    def build_once(self, *args, **kwargs):
        inner[:] = inner or [tiny.trainer(tmp_path / "inner", *callbacks(3))]

    inner, builder = [], type("Builder", (TrainerCallback,), {event: build_once})()
    outer = tiny.trainer(tmp_path / "outer", builder, *callbacks())
    assert [history(outer), history(inner[0])] == [attached(tmp_path), attached(tmp_path, 3)]


def test_one_list_serves_two_trainers_in_turn(tmp_path):
    shared = callbacks()
    first, second = (tiny.trainer(tmp_path / name, *shared) for name in "ab")
    assert history(first) == history(second) == attached(tmp_path)


def test_a_callback_that_was_added_later_is_named(tmp_path):
    (trainer := tiny.trainer(tmp_path)).add_callback(PackingCallback())
    with pytest.raises(CurriError, match=r"PackingCallback was added to a trainer that was already built.*attach"):
        trainer.train()
