import copy
from importlib.util import find_spec

import pytest
import torch
from peft import get_peft_model

from curri_plugins import (
    CurriError,
    HealthCallback,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    attach,
    evaluate,
    online_dataset,
    score_prompts,
)
from curri_plugins.curriculum.model_scorers import PerplexitySpread
from curri_plugins.models.generation.engine import Engine
from curri_plugins.plugins.resolve import resolve
from tests import scenarios, tiny
from tests.vllm_stand_in import Client, named

MODES = {
    "colocate": "vllm",
    "sleep": {"name": "vllm", "vllm_enable_sleep_mode": True},
    "server": {"name": "vllm", "vllm_mode": "server", "vllm_server_port": 8123},
}


def online(folder, *callbacks, generator="vllm", sampler="on_policy", every="epoch", **args):
    sampling = OnlineSamplingCallback(
        sampler, tiny.likes_a, resample_every=every, max_new_tokens=4, generator=generator
    )
    args = {"policy": named(tiny.model()), "data": online_dataset(tiny.prompts(4)), "num_train_epochs": 2} | args
    return attach(tiny.trainer(folder, sampling, *callbacks, **args))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("every", "steps"), [("epoch", [0, 2]), ("step", [0, 1, 2, 3])])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.matrix
def test_it_gets_the_weights_before_each_sampling(tmp_path, vllm, monkeypatch, mode, every, steps, lora):
    def note(step):
        model = copy.deepcopy(trainer.model).merge_and_unload() if lora else trainer.model
        expected[step] = tiny.weights(model)

    monkeypatch.setattr(Engine, "sample", None)
    monkeypatch.setattr("curri_plugins.training.features.reference.estimate_kl", lambda *args, **kwargs: 0.0)
    expected, moving = {0: tiny.weights(tiny.model())}, ReferenceUpdateCallback("interval", every=3)
    peft = tiny.lora() if lora else None
    trainer = online(tmp_path, moving, tiny.After(note), generator=MODES[mode], every=every, peft=peft)
    trainer.train()
    (engine,) = vllm
    torch.testing.assert_close(engine.syncs, [expected[step] for step in steps], atol=1e-6, rtol=0)
    assert not tiny.same(engine.syncs[0], engine.syncs[-1])
    assert engine.responses == 16
    assert trainer.accelerator.gradient_state.num_steps == 1


def test_a_prompts_samples_differ_and_end_where_the_chat_does(tmp_path, vllm):
    data = online_dataset(tiny.prompts(8), chat=True)
    policy = named(tiny.model(eos_token_id=[1, 7, 8, 9, 10, 11, 12, 13, 14]))
    online(tmp_path, data=data, policy=policy, num_train_epochs=1).train()
    pairs = [(pair["chosen"], pair["rejected"]) for pair in tiny.round_pairs(tmp_path, 1)]
    assert sum(first["token_ids"] != second["token_ids"] for first, second in pairs) >= 6
    ends = set(policy.generation_config.eos_token_id)
    for response in (response for pair in pairs for response in pair):
        assert not ends & set(response["token_ids"][:-1])
        assert response["truncated"] == (response["token_ids"][-1] not in ends)
    assert {response["truncated"] for pair in pairs for response in pair} == {True, False}


@pytest.mark.parametrize("sampler", ["hybrid", "mix_p_resampled"])
@pytest.mark.slow
def test_a_colocated_run_resumes_exactly_and_health_checks_change_nothing(tmp_path, vllm, sampler):
    def run(resume, *callbacks):
        trainer = online(tmp_path, *callbacks, sampler=sampler, num_train_epochs=3, save_strategy="steps", save_steps=3)
        trainer.train(resume)
        return trainer

    unbroken = run(None)
    (tmp_path / "_curri" / "rounds" / "round-0003.jsonl").unlink()
    resumed = run(str(tmp_path / "checkpoint-3"))
    assert scenarios.comparable(resumed) == scenarios.comparable(unbroken)
    assert tiny.logged(unbroken, "curri/mixed_share")[-1] > 0
    before = vllm[0].responses
    watched = run(None, HealthCallback(1, num_prompts=100, max_new_tokens=1))
    assert tiny.same(tiny.weights(watched.model), tiny.weights(unbroken.model))
    assert vllm[0].responses - before > 600


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_scores_have_the_log_probabilities_of_temperature_1(vllm, temperature):
    model, seen = named(tiny.model()), []

    class Seeing(PerplexitySpread):
        def _spread(self, row, samples):
            seen.extend((tiny.tokenizer()(row["prompt"]).input_ids, sample) for sample in samples)
            return super()._spread(row, samples)

    data = tiny.pairs(3, prompt=["a b", "c", "a " * 126])  # The last leaves the context room for two tokens.
    scorer = Seeing(samples=2, max_new_tokens=2, temperature=temperature, generator="vllm")
    score_prompts(data, model, scorer, tokenizer=tiny.tokenizer())
    assert len(seen) == vllm[0].responses == 6
    for prompt, sample in seen:
        assert sample.log_probs == pytest.approx(
            tiny.plain_log_probs(model, prompt, sample.token_ids).tolist(), abs=1e-4
        )


def test_health_checks_measure_the_kl_of_its_samples(tmp_path, vllm):
    health = HealthCallback(num_prompts=1, max_new_tokens=1, generator="vllm")
    trainer = attach(tiny.trainer(tmp_path, health, policy=named(tiny.model()), data=tiny.pairs(1), max_steps=2))
    trainer.train()
    prompt = trainer.train_dataset[0]["prompt_ids"]
    p, q = (tiny.plain_logits(model, prompt)[-1].softmax(-1) for model in (trainer.model, tiny.model()))
    assert tiny.logged(trainer, "curri/kl_to_start") == pytest.approx([(p * (p / q).log()).sum().item()], rel=1e-3)
    assert vllm[0].responses == 1


def test_one_engine_answers_for_both_models_of_an_evaluation(vllm):
    models = [named(tiny.model(seed=seed)) for seed in (0, 1)]
    settings = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 4, "temperature": 1e-4, "grid": (1, 1)}
    local, found = (
        evaluate(*models, tiny.prompts(5), tiny.likes_a, generator=generator, **settings)
        for generator in ("local", "vllm")
    )
    assert found["samples"] == local["samples"]
    assert found["kl"] == pytest.approx(local["kl"], rel=1e-4)
    assert [engine.responses for engine in vllm] == [10]


def test_the_options_reach_it(tmp_path, vllm):
    generator = {"name": "vllm", "vllm_gpu_memory_utilization": 0.2, "vllm_max_model_length": 32}
    online(tmp_path, generator=generator, num_train_epochs=1).train()
    expected = {"model": "tiny", "gpu_memory_utilization": 0.2, "max_model_len": 32, "trust_remote_code": False}
    assert expected.items() <= vllm[0].options.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "mix_p"}, "cannot mix logits.*mix_p_resampled"),
        ({"generator": {"name": "vllm", "mode": "server"}}, "Did you mean 'vllm_mode'"),
        ({"generator": {"name": "vllm", "vllm_server_port": 1}}, "no effect with vllm_mode='colocate'"),
        ({"generator": {"name": "vllm", "vllm_gpu_memory_utilization": 30}}, "vllm_gpu_memory_utilization=30"),
        ({"generator": {"name": "vllm", "vllm_max_model_length": 5}}, "Raise vllm_max_model_length=5"),
        ({"policy": tiny.model()}, "loads the model by its name"),
    ],
)
def test_refusals(tmp_path, vllm, settings, message):
    with pytest.raises(CurriError, match=message):
        online(tmp_path, **settings).train()


def test_a_generator_that_cannot_follow_the_weights_is_refused():
    with pytest.raises(CurriError, match="cannot be given the weights"):
        HealthCallback(generator=lambda requests, context: [])


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_the_extra_is_named():
    with pytest.raises(CurriError, match=r"\[vllm\]"):
        OnlineSamplingCallback("on_policy", tiny.likes_a, generator="vllm")


def test_a_server_gets_no_more_prompts_at_once_than_it_takes(tmp_path, vllm, monkeypatch):
    def generate(self, prompts, **settings):
        sizes.append(len(prompts))
        return stock(self, prompts, **settings)

    sizes, stock = [], Client.generate
    monkeypatch.setattr(Client, "generate", generate)
    monkeypatch.setattr("curri_plugins.sampling.vllm._MAX_PROMPTS", 3)
    online(tmp_path, generator=MODES["server"], num_train_epochs=1).train()
    assert sizes == [3, 3, 2]
    assert len(tiny.round_pairs(tmp_path, 1)) == 4


@pytest.mark.parametrize("is_remote", [False, True])
def test_it_starts_from_an_adapters_base_model_and_trusts_only_code_that_already_runs(tmp_path, vllm, is_remote):
    base = named(tiny.model())
    if is_remote:
        base.__class__ = type("Remote", (type(base),), {"__module__": "transformers_modules.tiny"})
    (policy := get_peft_model(base, tiny.lora())).name_or_path = "adapter"
    with resolve("generator", "vllm").instance.sampling_backend.following(policy, tiny.tokenizer()):
        assert (vllm[0].options["model"], vllm[0].options["trust_remote_code"]) == ("tiny", is_remote)
    assert policy.name_or_path == "adapter"
