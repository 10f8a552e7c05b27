"""`held_out_margin` and `drop_hardest`."""

import copy
import itertools

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from torch.nn.functional import logsigmoid

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    GroupCallback,
    OnlineSamplingCallback,
    attach,
    load_preferences,
    online_dataset,
    score_pairs,
)
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.curriculum import margin as probe
from curri_plugins.curriculum.margin import SideAdapter
from curri_plugins.evaluation.report.page import write_report
from tests import plain, tiny

MARGIN = {"name": "held_out_margin", "learning_rate": 0.002, "batch_size": 4, "epochs": 3}
FLIPPED = [3, 10, 17, 28, 41]


def noisy(count=48):
    """It has no scores."""
    sides = [(" b d ", " a c ") if number in FLIPPED else (" a c ", " b d ") for number in range(count)]
    chosen, rejected = map(list, zip(*sides, strict=True))
    return Dataset.from_dict({"prompt": tiny.prompts(count), "chosen": chosen, "rejected": rejected})


def margins(data, model=None, cache_dir=None, **options):
    model = tiny.model() if model is None else model
    return score_pairs(data, model, MARGIN | options, tokenizer=tiny.tokenizer(), cache_dir=cache_dir)[
        "distinguishability"
    ][:]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_margins_are_those_of_a_plain_loop_with_peft(family):
    data = tiny.pairs(6).map(lambda row: {side: f"{row[side]} " for side in ("chosen", "rejected")})
    found = margins(data, tiny.model(family), learning_rate=0.02, batch_size=3, epochs=2, rank=4)
    by_hash = sorted(range(6), key=lambda n: digest(42, data[n]["prompt"]))
    start = tiny.model(family).eval()

    def margin(model, row):
        ours, theirs = (
            [plain.log_probs(m, row["prompt"], row[s]).sum() for s in ("chosen", "rejected")] for m in (model, start)
        )
        return 0.1 * (ours[0] - ours[1] - (theirs[0] - theirs[1]).detach())

    for scored, trained in itertools.permutations((by_hash[::2], by_hash[1::2])):
        model = get_peft_model(tiny.model(family), tiny.lora(lora_alpha=8)).eval()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        initial = SideAdapter(start, 4, 2, derive_seed(42) // 2).weights.split([weight.numel() for weight in weights])
        for weight, values in zip(weights, initial, strict=True):
            weight.data = values.detach().view(weight.T.shape).T.clone()
        optimizer = torch.optim.Adam(weights)
        for learning_rate in (0.02, 0.01):
            optimizer.zero_grad()
            (sum(-logsigmoid(margin(model, data[n])) for n in trained) / 3).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        assert [found[n] for n in scored] == pytest.approx([margin(model, data[n]).item() for n in scored], abs=3e-3)


@pytest.mark.parametrize("lora", [False, True])
def test_flipped_labels_score_lowest_and_the_model_is_left_as_it_was(lora):
    model = get_peft_model(tiny.model(), tiny.lora()) if lora else tiny.model()
    before, state = copy.deepcopy(model.train()), torch.get_rng_state()
    found = margins(noisy(), model)
    assert sorted(sorted(range(48), key=found.__getitem__)[:5]) == FLIPPED
    assert tiny.same(tiny.weights(model), tiny.weights(before))
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [
        (p.requires_grad, None) for p in before.parameters()
    ]
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_no_pair_is_scored_by_a_model_that_trained_on_its_prompt():
    data = load_preferences(tiny.rankings(6), "all")
    swapped = data.map(
        lambda r: {"chosen": r["rejected"], "rejected": r["chosen"]} if r["prompt"] == data[0]["prompt"] else r
    )
    first, second = margins(data, folds=3), margins(swapped, folds=3)
    assert second[:3] == pytest.approx([-margin for margin in first[:3]], abs=1e-6)
    assert second[3:] != pytest.approx(first[3:], abs=1e-3)


@pytest.mark.parametrize("passes", [2, 9, 22, 23, 35])
def test_a_stopped_scoring_goes_on_where_it_was(tmp_path, monkeypatch, passes):
    monkeypatch.setattr(probe, "_SECONDS_BETWEEN_SAVES", -1)
    calls, stock, stop = [], probe.response_log_probs, None

    def counted(*args):
        if len(calls) == stop:
            raise KeyboardInterrupt
        calls.append(1)
        return stock(*args)

    monkeypatch.setattr(probe, "response_log_probs", counted)
    expected, total, stop = margins(noisy(), cache_dir=tmp_path / "unbroken"), len(calls), passes
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        margins(noisy(), cache_dir=tmp_path)
    stop = None
    assert margins(noisy(), cache_dir=tmp_path) == margins(noisy(), cache_dir=tmp_path) == expected
    assert len(calls) <= total + 1
    assert not list(tmp_path.glob("unfinished/*"))


def test_other_labels_settings_or_weights_are_not_taken_from_the_cache():
    others = [margins(noisy(8), beta=0.2), margins(tiny.pairs(8)), margins(noisy(8), tiny.model(seed=1))]
    assert all(other != margins(noisy(8)) for other in others)


def test_inside_a_run_the_settings_are_the_runs(tmp_path, capsys):
    run = {"learning_rate": 0.03, "beta": 0.3, "max_length": 12}
    data = noisy(16)
    margins(data, **run, batch_size=6, epochs=1)
    callback = CurriculumCallback(pair_scorer="held_out_margin", grid=(1, 2))
    tiny.trainer(tmp_path, callback, data=data, peft=tiny.lora(), gradient_accumulation_steps=3, **run).train()
    assert capsys.readouterr().out.count("held-out rows are in the cache") == 2


@pytest.mark.parametrize("grid", [(1, 1), (2, 3)])
def test_the_hardest_pairs_never_reach_the_model_and_are_reported(tmp_path, capsys, grid):
    callback = CurriculumCallback("length", MARGIN, grid=grid, drop_hardest=0.125)
    trainer = tiny.trainer(tmp_path, callback, data=noisy(), per_device_train_batch_size=4)
    watch = tiny.Watch(trainer)
    trainer.train()
    dropped = set(range(48)) - set(watch.rows)
    assert (len(watch.rows), len(dropped)) == (48, 6)
    assert set(FLIPPED) < dropped == {row["row"] for row in tiny.lines(tmp_path / "_curri" / "dropped.jsonl")}
    assert "Dropped: the hardest 6 of the 48 rows, with a held_out_margin" in capsys.readouterr().out
    assert "the hardest 6 of 48 rows, by held_out_margin" in write_report([tmp_path]).read_text()


@pytest.mark.parametrize("pairs", ["list", "adjacent"])
def test_the_hardest_groups_are_dropped(tmp_path, pairs):
    rows = [
        {"prompt": prompt, "responses": [" a c ", " b d ", " e f "], "scores": [0, 1, 2] if n in (2, 9) else [2, 1, 0]}
        for n, prompt in enumerate(tiny.prompts(20))
    ]
    data = load_preferences(rows, pairs).remove_columns(["score_chosen", "score_rejected"])
    callbacks = GroupCallback(), CurriculumCallback("length", MARGIN, grid=(1, 1), drop_hardest=0.1)
    trainer = attach(tiny.trainer(tmp_path, *callbacks, data=data))
    watch = tiny.Watch(trainer, paired=False)
    trainer.train()
    assert set(range(20)) - set(watch.rows) == {2, 9}


def test_each_round_drops_its_closest_pairs(tmp_path):
    callbacks = (
        OnlineSamplingCallback("on_policy", tiny.likes_a, "hard", max_new_tokens=6),
        CurriculumCallback(grid=(1, 1), drop_hardest=0.25),
    )
    trainer = tiny.trainer(tmp_path, *callbacks, data=online_dataset(tiny.prompts(8)))
    watch = tiny.Watch(trainer)
    trainer.train()
    gaps = {
        pair["row"]: pair["chosen"]["reward"] - pair["rejected"]["reward"] for pair in tiny.round_pairs(tmp_path, 1)
    }
    assert sorted(gaps[row] for row in set(watch.rows)) == pytest.approx(sorted(gaps.values())[2:])


def test_equal_scores_are_dropped_at_random_with_a_warning(tmp_path):
    callback = CurriculumCallback(grid=(1, 1), drop_hardest=0.5)
    trainer = tiny.trainer(tmp_path, callback, data=tiny.pairs(12, score_chosen=[1.0] * 12))
    watch = tiny.Watch(trainer)
    with pytest.warns(CurriWarning, match="drops at random"):
        trainer.train()
    assert sorted(set(watch.rows)) not in ([*range(6)], [*range(6, 12)])


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"drop_hardest": 0.2}, noisy(4), "needs a pair scorer.*held_out_margin"),
        ({"drop_hardest": 1}, noisy(4), "less than 1"),
        ({"pair_scorer": MARGIN | {"folds": 5}}, noisy(4), "a prompt for each of 5 folds"),
        ({"pair_scorer": MARGIN | {"folds": 1}}, noisy(4), "folds=1"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, data, message):
    with pytest.raises(CurriError, match=message):
        tiny.trainer(tmp_path, CurriculumCallback("length", **options), data=data).train()
