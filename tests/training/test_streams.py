"""Groups from a stream give what the same rows give in memory."""

import itertools

import pytest
from datasets import Dataset, IterableDataset
from safetensors.numpy import load_file

from curri_plugins import (
    CurriError,
    CurriWarning,
    GroupCallback,
    HealthCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    load_preferences,
)
from curri_plugins.data import preferences
from curri_plugins.training import compat
from curri_plugins.training.features import streams
from tests import tiny

RANKINGS = Dataset.from_list(tiny.rankings(12))


def run(folder, data, *callbacks, resume=None, **args):
    args = {"max_steps": 6, "train_sampling_strategy": "sequential", "gradient_checkpointing": False} | args
    trainer = tiny.trainer(folder, *callbacks, PackingCallback(), data=data, **args)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    ("pairs", "chat", "callback", "chunk"),
    [
        ("list", False, GroupCallback, 512),
        ("list", True, lambda: GroupCallback(size=3, reward_scale=1), 5),
        ("list", False, lambda: GroupCallback("lipo", size=256, reward_scale=1), 5),
        ("all", True, GroupCallback, 512),
        ("top", False, lambda: GroupCallback(labels="hard"), 4),
    ],
)
@pytest.mark.matrix
def test_the_losses_are_those_in_memory_and_so_is_evaluation(tmp_path, monkeypatch, pairs, chat, callback, chunk):
    monkeypatch.setattr(streams, "_CHUNK_ROWS", chunk)
    found = []
    for source in (RANKINGS, RANKINGS.to_iterable_dataset()):
        data = load_preferences(source, pairs, chat=chat)
        assert type(data) is type(source)
        evaluated = load_preferences(source.take(3 if pairs == "top" else 1), pairs, chat=chat)
        trainer = run(tmp_path, data, callback(), given={"eval_dataset": evaluated}, max_steps=8)
        found.append([*tiny.logged(trainer), trainer.evaluate()["eval_loss"]])
    assert found[1] == pytest.approx(found[0], abs=1e-4)
    assert len(set(found[0])) == 9


@pytest.mark.slow
def test_it_resumes_exactly_past_the_streams_end_and_may_be_extended(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_CHUNK_ROWS", 5)

    def weights(resume=None, max_steps=10):
        data = load_preferences(RANKINGS.select(range(11)).to_iterable_dataset(), "list").shuffle(0, buffer_size=4)
        callbacks = GroupCallback(size=3), ReferenceUpdateCallback("interval", every=3), HealthCallback()
        settings = {"save_steps": 4, "max_steps": max_steps, "lr_scheduler_type": "constant"}
        return tiny.weights(run(tmp_path, data, *callbacks, resume=resume, **settings).model)

    unbroken = weights()
    assert tiny.same(weights(str(tmp_path / "checkpoint-8")), unbroken)
    weights(max_steps=4)
    assert tiny.same(weights(str(tmp_path / "checkpoint-4")), unbroken)


def test_an_endless_stream_is_read_as_needed_and_nothing_piles_up(tmp_path):
    def endless():
        for number in itertools.count():
            assert number < 2000
            yield {"prompt": f"t{number % 48} t{number // 48}", "responses": [" a", " b"], "scores": [number % 5, 1]}

    with pytest.warns(CurriWarning, match="Read 51. rows of the stream. Left out: 12. ties"):
        trainer = run(
            tmp_path, load_preferences(IterableDataset.from_generator(endless), "list"), GroupCallback(), save_steps=6
        )
    assert trainer.state.global_step == 6
    assert len(load_file(tmp_path / "checkpoint-6" / "curri" / "reference_log_probs.safetensors")["keys"]) == 0


def test_workers_change_no_row_however_uneven_the_shards(tmp_path):
    def shards(rows):
        yield from (row for some in rows for row in lists.select(some))

    lists = load_preferences(RANKINGS, "list")
    data = IterableDataset.from_generator(shards, gen_kwargs={"rows": [range(10), range(10, 12)]})
    trainer = tiny.trainer(tmp_path, GroupCallback(), data=data, max_steps=6, dataloader_num_workers=2)
    watch = tiny.Watch(trainer, paired=False)
    trainer.train()
    assert list(dict.fromkeys(watch.rows)) == list(range(12))


@pytest.mark.skipif(not compat.drops_full_prompts(), reason="This TRL keeps such rows.")
@pytest.mark.parametrize(("pairs", "workers"), [("list", 0), ("list", 1), ("best_worst", 0), ("best_worst", 1)])
@pytest.mark.matrix
def test_rows_that_trl_drops_are_counted_once_however_many_epochs_are_read(tmp_path, pairs, workers):
    rows = [row | {"prompt": row["prompt"] + " a" * 70 * (n % 4 == 1)} for n, row in enumerate(RANKINGS)]
    data = load_preferences(Dataset.from_list(rows).to_iterable_dataset(), pairs)
    callbacks = [GroupCallback()] if pairs == "list" else [PackingCallback()]
    trainer = tiny.trainer(tmp_path, *callbacks, data=data, max_steps=10, dataloader_num_workers=workers)
    watch = tiny.Watch(trainer, paired=False)
    with pytest.warns(CurriWarning, match="TRL dropped 3 of the 12 rows"):
        trainer.train()
    if pairs == "list":
        assert set(watch.rows) == set(range(12)) - {1, 5, 9}
    assert len(list(trainer.train_dataset)) == 9


def test_the_same_trainer_resumes_a_shuffled_stream(tmp_path):
    data = load_preferences(RANKINGS, "list").to_iterable_dataset().shuffle(0)
    unbroken = tiny.weights((trainer := run(tmp_path, data, GroupCallback(), max_steps=9, save_steps=8)).model)
    trainer.train(str(tmp_path / "checkpoint-8"))
    assert tiny.same(tiny.weights(trainer.model), unbroken)


def test_a_layout_whose_rows_may_be_anywhere_is_read_whole():
    rows = Dataset.from_list(
        [{"prompt": f"p{n}", "response": f"r{s}", "score": s} for s in (0, 1) for n in range(1100)]
    )
    assert len(load_preferences(rows.to_iterable_dataset(), "list")) == 1100


def test_what_needs_all_rows_is_refused(tmp_path):
    with pytest.raises(CurriError, match="SoftLabelCallback needs rows that can be counted"):
        run(tmp_path, tiny.pairs(4).to_iterable_dataset(), SoftLabelCallback())


def test_a_stream_is_all_chats_or_all_text(monkeypatch):
    turn = [{"role": "user", "content": "d"}, {"role": "assistant", "content": "e"}]
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c", "history": each} for each in ([], turn)])
    assert list(load_preferences(rows.to_iterable_dataset())) == list(load_preferences(rows))
    monkeypatch.setattr(preferences, "_STREAM_ROWS_TRIED", 1)
    with pytest.raises(CurriError, match=r"row 1 .* only some rows of the stream are chats"):
        list(load_preferences(rows.to_iterable_dataset()))
