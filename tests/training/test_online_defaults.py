"""Beside `AutoCallback`, online DPO gets the recommended settings, and a length limit that fits the model."""

import pytest

from curri_plugins import (
    AutoCallback,
    CurriculumCallback,
    CurriWarning,
    GroupCallback,
    OnlineSamplingCallback,
    online_dataset,
)
from curri_plugins.sampling import length_limit
from tests import tiny

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def build(folder, *callbacks, chat=False, **args):
    return tiny.trainer(folder, *callbacks, data=online_dataset(tiny.prompts(8), chat=chat), **args)


def sampling(*sampler, **settings):
    return OnlineSamplingCallback(*sampler, judge=tiny.likes_a, **settings)


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return tiny.weights(trainer.model)


def settings_of(folder):
    return tiny.plan(folder)["settings"]


def ending_at(length):
    """Return a model whose responses end at `length` tokens and no sooner. With None, they never end."""
    policy = tiny.model(max_position_embeddings=1024)
    steps = [0]

    def steer(module, args, kwargs, output):
        if not module.training and getattr(output, "logits", None) is not None:
            steps[0] = steps[0] + 1 if kwargs["input_ids"].shape[1] == 1 else 1
            output.logits[..., tiny.EOS] = 1e4 if length and steps[0] >= length else -1e4

    policy.register_forward_hook(steer, with_kwargs=True)
    return policy


def test_it_trains_as_the_recommended_settings_spelt_out(tmp_path):
    auto = trained(build(tmp_path / "auto", sampling(max_new_tokens=3), AutoCallback(), max_steps=6))
    spelt_out = sampling("on_policy", candidates=4, resample_every="step", temperature=1.0, max_new_tokens=3)
    assert tiny.same(
        auto,
        trained(build(tmp_path / "b", spelt_out, GroupCallback(), CurriculumCallback(), AutoCallback(), max_steps=6)),
    )
    groups = tiny.lines(tmp_path / "auto/_curri/rounds/steps.jsonl")
    assert [group["step"] for group in groups] == [step for step in range(1, 7) for _ in range(2)]
    assert {tuple(tuple(each["source"]) for each in group["responses"]) for group in groups} == {((1, 0),) * 4}
    assert settings_of(tmp_path / "auto")["curriculum"]["selector"]["name"] == "learnability"


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("callbacks", "sampler", "resample_every", "temperature"),
    [
        (lambda: [sampling("mix_p"), AutoCallback()], {"name": "mix_p", "candidates": 4}, "step", 1.0),
        (lambda: [sampling()], {"name": "mix_p"}, 1, 0.7),
        (
            lambda: [AutoCallback(), sampling(mix_ratio=1.0)],
            {"name": "mix_p", "mix_ratio": 1, "candidates": 4},
            "step",
            1,
        ),
        (lambda: [sampling(temperature=0.5), AutoCallback("groups")], {"name": "on_policy"}, "step", 0.5),
        (
            lambda: [sampling(), GroupCallback(size=3), AutoCallback()],
            {"name": "on_policy", "candidates": 3},
            "step",
            1,
        ),
        (
            lambda: [sampling(candidates=2), CurriculumCallback("length", grid=(1, 2)), AutoCallback()],
            {"name": "on_policy", "candidates": 2},
            1,
            1.0,
        ),
    ],
    ids=["mix_p", "alone", "an option of mix_p", "pairs", "small groups", "the grid needs rounds"],
)
def test_what_the_user_sets_stays(tmp_path, callbacks, sampler, resample_every, temperature):
    build(tmp_path, *callbacks(), max_steps=1, max_length=160).train()
    online = settings_of(tmp_path)["online"]
    assert (online["sampler"], online["resample_every"]) == (sampler, resample_every)
    assert online["decoding"]["temperature"] == temperature


def test_a_run_that_began_with_other_defaults_resumes_with_those(tmp_path):
    unbroken = trained(build(tmp_path / "a", sampling(max_new_tokens=3), GroupCallback(), **SAVING))
    resumed = build(tmp_path / "b", sampling(), AutoCallback(["packing", "health"]), **SAVING)
    assert tiny.same(unbroken, trained(resumed, str(tmp_path / "a/checkpoint-2")))


@pytest.mark.matrix
@pytest.mark.parametrize(("length", "limit"), [(10, 20), (2, 16), (150, 300)])
def test_the_length_limit_follows_the_models_own_responses(tmp_path, length, limit):
    callback = sampling("on_policy", max_new_tokens="auto", resample_every="step")
    build(tmp_path, callback, policy=ending_at(length), max_steps=1, max_length=400).train()
    assert settings_of(tmp_path)["online"]["max_new_tokens"] == limit
    assert tiny.metrics(tmp_path, "curri/truncated_share")[0] == 0


@pytest.mark.matrix
@pytest.mark.parametrize(("chat", "message"), [(True, "cut off even at"), (False, "do not end by themselves")])
def test_responses_that_never_end_get_a_warning(tmp_path, monkeypatch, chat, message):
    monkeypatch.setattr(length_limit, "_ENDLESS_TOKENS", 128)
    callback = sampling("on_policy", max_new_tokens="auto", resample_every="step")
    trainer = build(tmp_path, callback, policy=ending_at(None), chat=chat, max_steps=1, max_length=40 if chat else 200)
    with pytest.warns(CurriWarning, match=message):
        trainer.train()
    limit = settings_of(tmp_path)["online"]["max_new_tokens"]
    assert 30 < limit < 40 if chat else limit == 128


def test_a_resumed_run_keeps_the_limit_that_it_measured(tmp_path, capsys):
    def run(folder, checkpoint=None):
        callback = sampling("on_policy", max_new_tokens="auto", resample_every="step")
        return trained(build(tmp_path / folder, callback, max_length=16, **SAVING), checkpoint)

    with pytest.warns(CurriWarning, match="cut off even at"):
        unbroken = run("a")
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(length_limit, "_sample_lengths")
        assert tiny.same(unbroken, run("b", str(tmp_path / "a/checkpoint-2")))
