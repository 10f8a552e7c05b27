import math
from collections import Counter

import pytest
from torch.utils.data import RandomSampler, SequentialSampler, WeightedRandomSampler
from trl import DPOTrainer

from curri_plugins import CurriculumCallback, CurriError, CurriWarning, ReferenceUpdateCallback, attach, score_prompts
from tests import tiny
from tests.tiny import Watch, column

SUM_PD = [(1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (1, 3), (3, 2), (2, 3), (3, 3)]


def by_level(**options):
    return CurriculumCallback(column("level"), **{"grid": (3, 1), "smoothing": 0} | options)


def levelled(*sizes):
    levels = [level for level, size in enumerate(sizes) for _ in range(size)]
    return tiny.pairs(len(levels), level=levels), levels


@pytest.mark.parametrize("attached", [False, True])
def test_rows_reach_the_model_in_the_planned_order(tmp_path, capsys, attached):
    data = tiny.pairs(36, level=[row // 12 for row in range(36)])
    trainer = tiny.trainer(tmp_path, CurriculumCallback(column("level"), smoothing=0), data=data)
    watch = Watch(attach(attach(trainer)) if attached else trainer)
    trainer.train()
    cells = [(row // 12 + 1, 3 - row % 3) for row in watch.rows]
    assert cells == [cell for cell in SUM_PD for _ in range(4)]
    assert sorted(watch.rows) == list(range(36))
    assert tiny.logged(trainer, "curri/stage") == [stage for stage in range(1, 10) for _ in range(2)]
    assert [event["step"] for event in tiny.events(tmp_path, "stage")] == list(range(1, 18, 2))

    stages = tiny.plan(tmp_path)["traversals"][0]["stages"]
    assert [(tuple(stage["cells"][0]), stage["rows"], stage["steps"]) for stage in stages] == [
        (c, 4, 2) for c in SUM_PD
    ]
    table = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert ["4", "(3,1)", "4", "2"] in table


def test_one_cell_and_a_fixed_reference_give_stock_losses(tmp_path):
    callbacks = CurriculumCallback(grid=(1, 1)), ReferenceUpdateCallback("fixed")
    ours = tiny.trainer(tmp_path, *callbacks, data=tiny.pairs(11), gradient_accumulation_steps=2)
    watch = Watch(ours)
    ours.train()
    data = tiny.pairs(11).select(watch.rows)
    stock = tiny.trainer(tmp_path, data=data, gradient_accumulation_steps=2, train_sampling_strategy="sequential")
    stock.train()
    assert tiny.logged(ours) == tiny.logged(stock)
    assert tiny.same(tiny.weights(ours.model), tiny.weights(stock.model))


@pytest.mark.parametrize("smoothing", [0, 1])
@pytest.mark.matrix
def test_uneven_stages_see_every_row_under_one_learning_rate_schedule(tmp_path, smoothing):
    data, levels = levelled(10, 7, 3)
    ours = tiny.trainer(tmp_path, by_level(grid=(5, 1), smoothing=smoothing), data=data, warmup_steps=2)
    stock, watch = tiny.trainer(tmp_path, data=data, warmup_steps=2), Watch(ours)
    ours.train(), stock.train()
    assert sorted(watch.rows) == list(range(20))
    assert ([levels[row] for row in watch.rows] == levels) == (not smoothing)
    assert tiny.logged(ours, "learning_rate") == tiny.logged(stock, "learning_rate")


def test_passes_differ_repeat_by_seed_and_keep_precomputed_values(tmp_path):
    def run(**args):
        callbacks = by_level(grid=(2, 1), pacing="proportional"), ReferenceUpdateCallback("fixed")
        trainer = tiny.trainer(tmp_path, *callbacks, data=levelled(8, 8)[0], num_train_epochs=2, **args)
        watch = Watch(trainer)
        trainer.train()
        return watch.rows, tiny.logged(trainer)

    rows, losses = run(precompute_ref_log_probs=True)
    assert sorted(rows[:8]) == sorted(rows[8:16]) == list(range(8))
    assert rows[:8] != rows[8:16]
    assert run() == (rows, pytest.approx(losses, abs=1e-4))
    assert run(data_seed=1)[0] != rows


def test_equal_pacing_gives_each_stage_the_same_steps(tmp_path):
    data, levels = levelled(12, 4, 2)
    trainer = tiny.trainer(tmp_path, by_level(grid=(9, 1), pacing="equal"), data=data)
    watch = Watch(trainer)
    trainer.train()
    assert [levels[row] for row in watch.rows] == [0] * 6 + [1] * 6 + [2] * 6


@pytest.mark.parametrize(
    "args",
    [
        {"num_train_epochs": 2, "gradient_accumulation_steps": 3},
        {"num_train_epochs": 1.5},
        {"max_steps": 5},
        {"max_steps": 25},
        {"dataloader_drop_last": True, "num_train_epochs": 2},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("pacing", ["per_epoch", "proportional"])
@pytest.mark.matrix
def test_the_steps_are_the_trainers_own(tmp_path, args, pacing):
    data, levels = levelled(7, 7, 7)
    ours = tiny.trainer(tmp_path, by_level(pacing=pacing), data=data, **args)
    stock = tiny.trainer(tmp_path, data=data, **args)
    watch, stock_watch = Watch(ours), Watch(stock)
    ours.train(), stock.train()
    assert list(map(len, watch.steps)) == list(map(len, stock_watch.steps))
    length = len(watch.rows) if pacing == "proportional" else 21 - ("dataloader_drop_last" in args)
    for rows in (watch.rows[start : start + length] for start in range(0, len(watch.rows), length)):
        assert (seen := [levels[row] for row in rows]) == sorted(seen)
        assert set(seen) == {0, 1, 2}
        visits = Counter(rows)
        assert max(visits.values()) - min(visits[row] for row in range(21)) <= 1


def test_by_default_each_epoch_has_every_row_and_every_stage(tmp_path, capsys):
    data, levels = levelled(16, 16, 16)
    callbacks = CurriculumCallback(column("level"), grid=(3, 1)), ReferenceUpdateCallback("per_stage", max_kl=None)
    trainer = tiny.trainer(tmp_path, *callbacks, data=data, num_train_epochs=2, per_device_train_batch_size=8)
    watch = Watch(trainer)
    trainer.train()
    for rows in (watch.rows[:48], watch.rows[48:]):
        assert sorted(rows) == list(range(48))
        assert (seen := [levels[row] for row in rows]) != sorted(seen)
        assert sum(seen[:16]) + 12 < sum(seen[32:])
    assert tiny.logged(trainer, "curri/stage") == [1, 1, 2, 2, 3, 3] * 2
    assert [event["step"] for event in tiny.events(tmp_path, "stage")] == [1, 3, 5, 7, 9, 11]
    assert [event["step"] for event in tiny.events(tmp_path, "reference_update")] == [2, 4, 6, 8, 10]
    assert ["2", "(2,1)", "16", "4", "2.00", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_resumed_run_may_be_given_more_epochs_but_not_another_plan_for_this_one(tmp_path):
    def rows(resume=None, **args):
        trainer = tiny.trainer(tmp_path / str(bool(args)), by_level(), data=levelled(2, 2, 2)[0], save_steps=2, **args)
        watch = Watch(trainer)
        trainer.train(resume)
        return watch.rows

    rows()
    checkpoint, whole = str(tmp_path / "False" / "checkpoint-2"), rows(num_train_epochs=2)
    assert rows(checkpoint, num_train_epochs=2) == whole[4:]
    assert [plan["steps"] for plan in tiny.plan(tmp_path / "True")["traversals"]] == [6]
    with pytest.raises(CurriError, match="max_steps was 3 and is 2"):
        rows(checkpoint, max_steps=2)


def test_too_few_steps_merge_cells(tmp_path):
    trainer = tiny.trainer(tmp_path, by_level(), data=levelled(4, 4, 4)[0], per_device_train_batch_size=6)
    with pytest.warns(CurriWarning, match="merged into 2 stages"):
        trainer.train()


def test_the_default_samples_once_and_prefers_a_column(tmp_path, capsys):
    spread = {"name": "perplexity_spread", "samples": 3, "max_new_tokens": 4}
    sampling = tiny.trainer(
        tmp_path, CurriculumCallback(spread, grid=(12, 1), smoothing=0), per_device_train_batch_size=1
    )
    watch = Watch(sampling)
    sampling.train()

    data = score_prompts(tiny.pairs(12), tiny.model(), spread, tokenizer=tiny.tokenizer())
    assert "12 of the 12 prompts are in the cache" in capsys.readouterr().out
    assert watch.rows == sorted(range(12), key=lambda row: data[row]["prompt_complexity"])
    reading = tiny.trainer(
        tmp_path, CurriculumCallback(grid=(12, 1), smoothing=0), data=data, per_device_train_batch_size=1
    )
    second = Watch(reading)
    reading.train()
    assert "prompt_complexity column" in capsys.readouterr().out
    assert second.rows == watch.rows


def test_an_axis_with_one_bin_is_not_scored(tmp_path):
    trainer = tiny.trainer(tmp_path, CurriculumCallback(lambda rows, context: 1 / 0, grid=(1, 3), smoothing=0))
    watch = Watch(trainer)
    trainer.train()
    assert [row % 3 for row in watch.rows] == [2] * 4 + [1] * 4 + [0] * 4


def test_without_scores_there_is_one_axis(tmp_path):
    data = tiny.pairs(12).remove_columns(["score_chosen", "score_rejected"])
    trainer = tiny.trainer(tmp_path, CurriculumCallback("length", grid=(12, 3), smoothing=0), data=data)
    watch = Watch(trainer)
    with pytest.warns(CurriWarning, match=r"one axis.*\(judge, reference_margin, held_out_margin, column"):
        trainer.train()
    assert (lengths := [len(data[row]["prompt"].split()) for row in watch.rows]) == sorted(lengths)


def test_ties_are_spread_unless_they_are_asked_to_come_last(tmp_path):
    data = tiny.pairs(24, score_chosen=[float(row % 3) for row in range(24)])
    last = tiny.trainer(tmp_path, CurriculumCallback(grid=(1, 3), smoothing=0, ties="last"), data=data)
    spread = tiny.trainer(tmp_path, CurriculumCallback(grid=(1, 3), smoothing=0), data=data)
    watches = Watch(last), Watch(spread)
    last.train()
    spread.train()
    assert [row % 3 for row in watches[0].rows[16:]] == [0] * 8
    assert sorted(row % 3 for row in watches[1].rows[:12]) == [0] * 4 + [2] * 8


def test_rows_that_trl_drops_are_counted_and_not_binned(tmp_path):
    data = tiny.pairs(8, level=list(range(8)), prompt=[f"t{row}" + " a" * 70 * (row > 3) for row in range(8)])
    trainer = tiny.trainer(tmp_path, by_level(grid=(2, 1)), data=data)
    if len(trainer.train_dataset) == 8:
        pytest.skip("this release of TRL keeps such rows")
    with pytest.warns(CurriWarning, match="TRL dropped 4 rows"):
        trainer.train()
    assert tiny.logged(trainer, "curri/stage") == [1, 2]


@pytest.mark.parametrize(
    ("options", "data", "args", "message"),
    [
        (
            {"pair_scorer": "score_gap"},
            tiny.pairs(4).remove_columns("score_chosen"),
            {},
            "reads the columns.*score_chosen",
        ),
        ({}, tiny.pairs(4, score_chosen=[1, 2, math.nan, 3]), {}, "nan for row 2"),
        ({}, tiny.pairs(4, score_chosen=[1, None, 2, 3]), {}, "for row 1"),
        ({"prompt_scorer": column("c")}, tiny.pairs(4, c=[1, 2, 3, math.inf]), {}, "inf for row 3"),
        ({"prompt_scorer": column("c")}, tiny.pairs(2, c=["easy", "hard"]), {}, "'easy' for row 0 .* not a number"),
        ({"prompt_scorer": column("c")}, tiny.pairs(2, c=["Level 1", "Level ?"]), {}, "row 1 .* labels with numbers"),
        ({"prompt_scorer": column("c")}, tiny.pairs(2, c=["gsm8k", "math500"]), {}, "row 1 .* not a number"),
        ({"ordering": lambda cells: cells[1:]}, None, {}, "each of the cells"),
        ({}, None, {"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        ({}, tiny.pairs(4).to_iterable_dataset(), {"max_steps": 2}, "streaming"),
        ({}, None, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
    ],
)
def test_bad_input_fails_before_the_first_step(tmp_path, options, data, args, message):
    trainer = tiny.trainer(tmp_path, CurriculumCallback(**{"prompt_scorer": "length"} | options), data=data, **args)
    watch = Watch(trainer)
    with pytest.raises(CurriError, match=message):
        trainer.train()
    assert not watch.batches


@pytest.mark.parametrize("label", ["Level {}", "level-{}", "{} steps"])
def test_labels_are_ordered_by_their_numbers(tmp_path, label):
    data = tiny.pairs(4, level=[label.format(number) for number in (10, 2, 1, 9)])
    callback = CurriculumCallback(column("level"), grid=(4, 1), smoothing=0)
    trainer = tiny.trainer(tmp_path, callback, data=data, per_device_train_batch_size=1)
    watch = Watch(trainer)
    trainer.train()
    assert watch.rows == [2, 1, 3, 0]


@pytest.mark.parametrize(
    "options", [{"grid": 3}, {"grid": (0, 3)}, {"pacing": "even"}, {"smoothing": 2}, {"ties": "drop"}], ids=str
)
def test_bad_options_fail_at_once(options):
    with pytest.raises(CurriError, match=next(iter(options))):
        CurriculumCallback(**options)


def test_a_callback_added_late_needs_attach(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer.add_callback(CurriculumCallback("length"))
    with pytest.raises(CurriError, match=r"attach\(trainer, callback\)"):
        trainer.train()
    assert attach(trainer).train().global_step == 6


def test_an_unknown_trainer_is_refused(tmp_path):
    unknown = type("NewTrainer", (DPOTrainer.__mro__[1],), {"__module__": "trl.experimental.new"})
    trainer = unknown(tiny.model(), tiny.config(tmp_path), train_dataset=tiny.pairs(4), callbacks=[by_level()])
    with pytest.raises(CurriError, match="does not know how a NewTrainer makes its batches"):
        trainer.train()


@pytest.mark.parametrize(
    "sampler",
    [
        SequentialSampler,
        lambda rows: WeightedRandomSampler([1.0] * len(rows), len(rows)),
        lambda rows: RandomSampler(rows, replacement=True),
        lambda rows: RandomSampler(rows, num_samples=4),
    ],
)
def test_a_sampler_that_is_no_plain_shuffle_is_refused(sampler, tmp_path):
    class Own(DPOTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return sampler(self.train_dataset)

    with pytest.raises(CurriError, match="not a plain shuffle"):
        tiny.trainer(tmp_path, CurriculumCallback("length"), kind=Own).train()
