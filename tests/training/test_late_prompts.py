"""Prompts that a dataset's transform or an environment makes only as the trainer reads a row."""

import random

import pytest
from datasets import Dataset

from curri_plugins import CurriculumCallback, CurriError, HealthCallback, ReferenceUpdateCallback, TargetKLCallback
from curri_plugins.models.generation.engine import Engine
from tests import rewarded, tiny

# It shows all of a tool call, as TRL requires of a trainer with an environment.
TOOL_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {{ m.tool_calls or '' }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(text):
    return [{"role": "user", "content": text}]


def noting(seen):
    def scorer(rows, context):
        seen.extend(row["prompt"] for row in rows)
        return [len(context.encode(row)) for row in rows]

    return scorer


@pytest.mark.parametrize(("column", "form"), [("prompt", str), ("question", chat)])
@pytest.mark.matrix
def test_a_transform_gives_the_run_of_the_same_prompts_stored(tmp_path, column, form):
    def transform(batch):
        return {"prompt": [form(f"h g {text}") for text in batch[column]], "number": batch["number"]}

    def run(name, rows):
        callbacks = CurriculumCallback(noting(seen := [])), HealthCallback(2, num_prompts=3), TargetKLCallback(0.01)
        given = {"train_dataset": rows}
        trainer = rewarded.build(tmp_path / name, rewarded.Judge(), *callbacks, given=given, max_steps=3)
        trainer.train()
        checks = [(check["kl"], check["samples"]) for check in tiny.lines(tmp_path / name / "_curri" / "health.jsonl")]
        return seen, checks, tiny.logged(trainer, "learning_rate")

    raw = Dataset.from_dict({column: tiny.prompts(6), "number": range(6)})
    found = run("transformed", raw.with_transform(transform))
    assert found == run("stored", Dataset.from_dict(transform(raw[:])))
    assert found[0] == [form(f"h g {text}") for text in tiny.prompts(6)]


def test_a_scorer_sees_the_prompts_that_dpo_has_tokenized(tmp_path):
    def transform(batch):
        return batch | {"prompt": [chat(f"{prompt[0]['content']} h") for prompt in batch["prompt"]]}

    answers = {
        side: [[{"role": "assistant", "content": text}]] * 4 for side, text in (("chosen", "a"), ("rejected", "b"))
    }
    rows = Dataset.from_dict({"prompt": [chat(text) for text in tiny.prompts(4)], **answers})
    callback = CurriculumCallback(noting(seen := []), grid=(2, 1))
    trainer = tiny.trainer(tmp_path, callback, data=rows.with_transform(transform), remove_unused_columns=False)
    trainer.train()
    encoded = [trainer.processing_class(f"user {prompt[0]['content']} </s> assistant").input_ids for prompt in seen]
    assert encoded == list(trainer.train_dataset.with_format(None)["prompt_ids"])
    assert seen == [chat(f"{text} h") for text in tiny.prompts(4)]


def test_a_run_with_a_random_transform_can_be_resumed(tmp_path):
    def transform(batch):
        return batch | {"prompt": [text + " h" * rng.randrange(9) for text in batch["prompt"]]}

    rng, given = random.Random(0), {"train_dataset": rewarded.prompts(6).with_transform(transform)}
    for resume in (None, str(tmp_path / "checkpoint-1")):
        trainer = rewarded.build(
            tmp_path, judge := rewarded.Judge(), CurriculumCallback(), given=given, max_steps=2, save_steps=1
        )
        trainer.train(resume)
    assert [step for step, _, _ in judge.calls] == [1]


def with_environment(folder, prompt, observation, *callbacks):
    class Environment:
        def reset(self, **row):
            return observation

    rows = Dataset.from_dict({"number": range(4)} | ({} if prompt is None else {"prompt": [chat(prompt)] * 4}))
    given = {"train_dataset": rows, "environment_factory": Environment}
    given["processing_class"] = tiny.tokenizer(chat_template=TOOL_TEMPLATE)
    return rewarded.build(folder, rewarded.Judge(), *callbacks, given=given, beta=0.1, max_steps=4, save_steps=2)


@pytest.mark.skipif(tiny.IS_TRL_1_0, reason="its environments need jmespath")
@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
class TestEnvironments:
    @pytest.mark.parametrize("prompt", [None, "", "t0"])
    @pytest.mark.matrix
    def test_kl_and_health_are_measured_on_the_prompts_that_it_makes(self, tmp_path, monkeypatch, prompt):
        def run(resume):
            moving = ReferenceUpdateCallback(every=2, batches=1, max_new_tokens=2)
            trainer = with_environment(tmp_path, prompt, " a b", TargetKLCallback(0.02), HealthCallback(), moving)
            trainer.train(resume)
            return tiny.logged(trainer, "learning_rate"), tiny.lines(tmp_path / "_curri" / "health.jsonl")

        def sample(engine, requests, *args, **kwargs):
            asked.update(tiny.tokenizer().decode(request.prompt) for request in requests)
            return stock(engine, requests, *args, **kwargs)

        asked, stock = set(), Engine.sample
        monkeypatch.setattr(Engine, "sample", sample)
        rates, checks = run(None)
        assert checks[-1]["kl"] > 0
        assert run(str(tmp_path / "checkpoint-2")) == (rates, checks)
        assert asked == {f"user {'t0 ' if prompt else ''}a b </s> assistant"}

    @pytest.mark.parametrize("prompt", [None, "t0"])
    def test_no_prompt_is_scored_without_the_environments_part(self, tmp_path, prompt):
        trainer = with_environment(tmp_path, prompt, " a b", CurriculumCallback(noting([])))
        with pytest.raises(CurriError, match="supplies the prompt or a part of it, so the curriculum's prompt_scorer"):
            trainer.train()
        assert trainer.state.global_step == 0

    @pytest.mark.parametrize(
        ("callback", "observation"),
        [(HealthCallback, None), (CurriculumCallback, " a"), (lambda: CurriculumCallback(tiny.column("number")), " a")],
    )
    def test_what_needs_no_more_than_the_dataset_has_still_trains(self, tmp_path, callback, observation):
        trainer = with_environment(tmp_path, "t0", observation, callback())
        assert trainer.train().global_step == 4
        assert len(tiny.logged(trainer, "curri/tied_share")) == 4
