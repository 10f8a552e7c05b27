"""The curriculum and the health checks in `SFTTrainer` and `KTOTrainer`."""

import pytest
import trl
from datasets import Dataset
from transformers import PrinterCallback

from curri_plugins import CurriculumCallback, HealthCallback, score_prompts
from tests import scenarios, tiny

PROMPTS = [f"t{row}" + " a" * (8 - row) for row in range(8)]
ASKED = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
ANSWERS = [[{"role": "assistant", "content": "b " * 2 * row}] for row in range(8)]
LAYOUTS = {
    "messages": {"messages": [asked + answer for asked, answer in zip(ASKED, ANSWERS, strict=True)]},
    "completions": {"prompt": ASKED, "completion": ANSWERS},
    "text": {"text": [f"{prompt} b c d e " for prompt in PROMPTS]},
}


def build(folder, columns, *callbacks, kind="SFT", peft=None, **args):
    given = {"train_dataset": Dataset.from_dict(columns), "processing_class": tiny.tokenizer(), "peft_config": peft}
    given |= {"ref_model": tiny.model()} if kind == "KTO" else {}
    config = tiny.config(folder, getattr(trl, f"{kind}Config"), **args)
    trainer = getattr(trl, f"{kind}Trainer")(tiny.model(), args=config, callbacks=list(callbacks), **given)
    trainer.remove_callback(PrinterCallback)
    return trainer


@pytest.mark.parametrize("scorer", ["length", scenarios.SPREAD], ids=str)
@pytest.mark.matrix
def test_the_prompt_of_a_conversation_is_all_before_its_last_answer(tmp_path, scorer):
    def scores(columns):
        return [
            *score_prompts(Dataset.from_dict(columns), tiny.model(), scorer, tokenizer=tiny.tokenizer())[
                "prompt_complexity"
            ]
        ]

    expected = scores({"prompt": ASKED})
    assert scores(LAYOUTS["messages"]) == expected
    trainer = build(tmp_path, LAYOUTS["messages"], CurriculumCallback(scorer, grid=(8, 1), smoothing=0))
    stock, seen = trainer.training_step, []
    trainer.training_step = lambda model, batch, *rest: (
        seen.extend(batch["input_ids"][:, 1].tolist()) or stock(model, batch, *rest)
    )
    trainer.train()
    assert [token - tiny.FIRST_TAG for token in seen] == sorted(range(8), key=expected.__getitem__)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("messages", {}),
        ("completions", {"peft": tiny.lora()}),
        ("text", {}),
        ("messages", {"packing": True, "packing_strategy": "wrapped", "max_length": 24}),
        pytest.param("completions", {"kind": "KTO"}, marks=pytest.mark.skipif(tiny.IS_TRL_1_0, reason="experimental")),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_health_checks_measure_the_kl_and_change_nothing(tmp_path, layout, options):
    columns = LAYOUTS[layout] | ({"label": [True, False] * 4} if "kind" in options else {})
    plain, watched = (
        build(tmp_path / "plain", columns, **options),
        build(tmp_path, columns, HealthCallback(), **options),
    )
    plain.train(), watched.train()
    assert tiny.same(tiny.weights(watched.model), tiny.weights(plain.model))
    start, *_, last = tiny.lines(tmp_path / "_curri" / "health.jsonl")
    assert last["kl"] > 1e-3
    if layout != "text" and "packing" not in options:
        assert all(prompt in ASKED for prompt in start["prompts"])
